"""The residual branches that can go: those whose removal gives what their zeroed twin does."""

import functools
import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.sites.trial import SiteTrial, are_close
from prunekit.analysis.rehearsal.trial import Route
from prunekit.analysis.sites import DEPTH, Site, furthest_edits, passing
from prunekit.graph.caches import may_name_cache
from prunekit.graph.structure import Branch, describe
from prunekit.surgery.edits import PASSES, REMOVED, ZEROS, Edits, removed_paths, side_work_of
from prunekit.surgery.parent_attributes import key_of
from prunekit.utils.computed_weights import computed_weights
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.hooks import Hook
from prunekit.utils.isolation import isolated
from prunekit.utils.libraries import library_function
from prunekit.utils.model_copies import set_mode
from prunekit.utils.names import is_within
from prunekit.utils.nested import tensors_in
from prunekit.utils.torch_compat import forward_hooks

_NONE, _SOME, _ALL = range(3)


def depth_sites(trial: SiteTrial, others: list[Site]) -> list[Site] | str:
    branches = _closed_branches(trial)
    paths = {path for branch in branches for path in (*branch.modules, branch.added_in)}
    calls = trial.calls(paths, trial.routes[0].program) if branches else {}
    names = Counter(module for _, module in trial.model.named_modules(remove_duplicate=False))
    needed = [*trial.excluded, *trial.tapped, *(site.name for site in others)]

    def can_go(path: str) -> bool:
        module = trial.modules[path]
        hooks = [hook for inner in module.modules() for own in forward_hooks(inner) for hook in own.values()]
        is_watched = any(not (isinstance(hook, Hook) or type(hook).__module__.startswith("torch.")) for hook in hooks)
        is_needed = any(is_within(other, path) for other in needed) or _is_folded(trial.modules, path)
        return bool(path) and names[module] == 1 and not (is_watched or is_needed)

    def site(branch: Branch, removed: list[str], gives: int) -> Site | None:
        edits: Edits = {}
        for path in removed:
            if not can_go(path) or _loses_cache(trial, branch, trial.modules[path]) or len(calls.get(path, ())) != 1:
                return None
            result = calls[path][0][1]
            edits[key_of(path, REMOVED)] = [PASSES if edits else gives, len(result) + 1 if type(result) is tuple else 1]
        layers = (trial.graph.layers.get(name) for name in branch.layers)
        if not all(layer and layer.weight.startswith(removed_paths(edits)) for layer in layers):
            return None
        name = (
            removed[0]
            if gives == PASSES
            else next(p for p in removed if any(x.ndim > 1 for x in trial.modules[p].parameters()))
        )
        return Site(DEPTH, name, [{}, edits], trial.indices(branch.layers))

    def as_block(branch: Branch) -> Site | None:
        inside = [name for name, layer in trial.graph.layers.items() if is_within(layer.module, branch.added_in)]
        return site(branch, [branch.added_in], PASSES) if branch.is_identity and {*inside} == {*branch.layers} else None

    def as_modules(branch: Branch) -> Site | None:
        return site(branch, modules, ZEROS) if (modules := _with_weights(trial, branch)) else None

    found: list[Site] = []
    for form in (as_block, as_modules):
        done = {int(site.layers[0]) for site in found}
        waiting = [branch for branch in branches if trial.positions.get(branch.layers[0]) not in done]
        found += passing(list(filter(None, map(form, waiting))), functools.partial(_equal_their_twin, trial))
    return (
        sorted(found, key=lambda site: site.layers[0])
        or "no residual branch can be replaced by modules that do nothing"
    )


def _is_folded(modules: Mapping[str, nn.Module], path: str) -> bool:
    """Whether the module's parent will fold it into another layer for deployment, after which it costs nothing."""
    parent = modules[path.rpartition(".")[0]]
    folds = library_function(type(parent), "folds_children")
    return bool(folds and folds(parent))


def _with_weights(trial: SiteTrial, branch: Branch) -> list[str]:
    """Its modules up to the last that has weights. What follows, such as dropout, costs nothing on zeros."""
    ends = [index + 1 for index, path in enumerate(branch.modules) if trial.modules[path].state_dict()]
    return branch.modules[: max(ends, default=0)]


def _closed_branches(trial: SiteTrial) -> list[Branch]:
    """The branches that hold no other, and that on every route are read by their add alone."""
    branches = [branch for branch in trial.structure.branches if branch.is_closed and not branch.shortcut]
    if not branches:
        return []
    for route in trial.routes[1:]:
        set_mode(trial.model, training=route.training)
        with isolated(route.seed):
            structure = describe(trial.model, route.program)
        closed = [branch.layers for branch in structure.branches if branch.is_closed]
        branches = [
            each for each in branches if each.layers in closed or structure.edges.keys().isdisjoint(each.layers)
        ]
    layers = [set(branch.layers) for branch in branches]
    return [branch for branch, own in zip(branches, layers, strict=True) if not any(other < own for other in layers)]


def _loses_cache(trial: SiteTrial, branch: Branch, module: nn.Module) -> bool:
    """A decoder counts its position by what its attention has put into the cache, so a stand-in must keep count.

    Where the pass ran without a cache, any attention between ids and tokens may have one, if it takes more than its
    input.
    """
    if side_work_of(module):
        return False
    graph, structure = trial.graph, trial.structure
    written = (graph.layers[name].outputs for name in branch.layers if name in graph.layers)
    attends = any(group.heads and group.first in units for units in written for group in graph.groups)
    takes_ids = any("int" in x.dtype and len(x.shape) == 2 for x in structure.inputs)
    decodes = attends and takes_ids and any(output.kind == "tokens" for output in structure.outputs)
    for inner in module.modules():
        is_stock = isinstance(inner, torch.jit.ScriptModule) or type(inner).__module__.startswith("torch.")
        names = () if is_stock else inspect.signature(inner.forward).parameters
        may_cache = (decodes and len(names) > 1) or any(map(may_name_cache, names))
        if (branch.fills_cache and len(names) > 1) or (may_cache and getattr(inner, "is_causal", True)):
            return True
    return False


def _equal_their_twin(trial: SiteTrial, sites: list[Site]) -> bool:
    edits = furthest_edits(sites)
    weights = {layer.weight for layer in trial.graph.layers.values()}
    gone = removed_paths(edits)
    # A block that goes whole may hold a norm of the stream itself, which the twin keeps.
    inner = tuple(f"{path}." for branch in trial.structure.branches for path in branch.modules)
    zeroed: dict[Tensor, Any] = {
        parameter: torch.zeros_like
        for key, parameter in trial.model.named_parameters()
        if key.startswith(gone) and (key.startswith(inner) or key in weights)
    }
    copy = trial.edited(edits)
    for route in trial.routes:
        if route.training:  # which draws other random numbers, and must learn as well as before
            if (learning := _learning(copy, route)) < _ALL and learning < _learning(trial.model, route):
                return False
            continue
        with computed_weights(trial.model, zeroed):
            twin = trial.outputs(trial.model, route)
        if not are_close(trial.outputs(copy, route), twin):
            return False
    return True


def _learning(model: nn.Module, route: Route) -> int:
    """Which parameters get a gradient. DDP fails for one that only a removed module read."""
    set_mode(model, training=True)
    with suppress_model_errors(), isolated(route.seed), torch.enable_grad():
        total = [x.sum() for x in tensors_in(route.program.run(model)) if x.requires_grad]
        gradients = torch.autograd.grad(total, [x for x in model.parameters() if x.requires_grad], allow_unused=True)
        return _SOME if any(gradient is None for gradient in gradients) else _ALL
    return _NONE
