"""Torch-Pruning, driven to a FLOPs budget. It takes a share of channels, so that share is searched for."""

import copy
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch_pruning as tp
from torch import nn
from torch.optim.swa_utils import update_bn

from benchmarks.accuracy.meters import flops
from benchmarks.accuracy.problems import Problem
from prunekit.errors import BudgetError

Root = tuple[str, bool]  # a group's first layer, and whether its outputs are meant: for heads, it is a reader's inputs
Removed = tuple[tuple[Root, tuple[int, ...]], ...]  # the channels that go

_IMPORTANCE = {"magnitude": tp.importance.GroupMagnitudeImportance, "taylor": tp.importance.GroupTaylorImportance}
_SCOPES = {
    "uniform": {},
    "global": {"global_pruning": True},
    "isomorphic": {"global_pruning": True, "isomorphic": True},
}
# How transformers names attention's layers, and their number of heads. Its forward infers that number.
_ATTENTION = {"proj": "num_attention_heads", "lin": "n_heads"}
_RATIOS = 200  # the search moves in steps of one over this
_CLOSE_ENOUGH = 0.98


def with_gradients(problem: Problem, dense: nn.Module, batches: Iterable[Any]) -> nn.Module:
    scored = copy.deepcopy(dense).eval()
    for batch in batches:
        problem.loss(scored, batch).backward()
    return scored


def prune_with_peer(
    problem: Problem,
    dense: nn.Module,
    keep: float,
    batches: Iterable[Any],
    *,
    importance: str,
    scope: str,
    round_to: int | None = None,
    widen_early: bool = False,
    whole_embedding: bool = False,
    recalibrate: bool = False,
    scored: nn.Module | None = None,
    first_share: float = 0.1,
) -> nn.Module:
    """A pruned copy of `dense` with as many FLOPs as `keep` allows.

    Args:
        batches: Give Taylor importance its gradients.
        round_to: In place of the problem's.
        widen_early: Spend what rounding leaves of the budget on the first layers, not on the last.
        whole_embedding: Take only a transformer's heads and hidden channels.
        recalibrate: Measure BatchNorm's statistics again on `batches`.
        scored: `with_gradients` of `dense`, if that is at hand.
        first_share: Of the channels, at which the search starts.
    """
    scored = scored or with_gradients(problem, dense, batches if importance == "taylor" else ())
    names = {module: name for name, module in scored.named_modules()}
    budget = keep * flops(problem, scored)

    ignored = [scored.get_submodule(name) for name in problem.output_layers]
    if whole_embedding:
        ignored.append(next(module for module in scored.modules() if isinstance(module, nn.Conv2d | nn.Embedding)))
    heads = {
        getattr(module, f"{part}_{ending}"): getattr(module, count)
        for module in scored.modules()
        for ending, count in _ATTENTION.items()
        if hasattr(module, f"q_{ending}")
        for part in "qkv"
    } | {module.qkv: module.num_heads for module in scored.modules() if hasattr(module, "qkv")}

    def finished(removed: Removed) -> nn.Module:
        net = _cut(problem, dense, removed)
        if recalibrate:
            update_bn(batches, net)
        return net

    @cache
    def choice(ratio: int) -> Removed:
        pruner = tp.pruner.BasePruner(
            scored,
            problem.example(),
            importance=_IMPORTANCE[importance](),
            pruning_ratio=ratio / _RATIOS,
            round_to=round_to or problem.round_to,
            ignored_layers=list(ignored),
            num_heads=dict(heads),
            prune_num_heads=bool(heads),
            prune_head_dims=not heads,
            head_pruning_ratio=ratio / _RATIOS * bool(heads),
            forward_fn=problem.raw_outputs,
            **_SCOPES[scope],
        )
        return tuple(
            ((names[dep.target.module], pruner.DG.is_out_channel_pruning_fn(dep.handler)), tuple(sorted(channels)))
            for dep, channels in (group[0] for group in pruner.step(interactive=True))
        )

    @cache
    def cost(removed: Removed) -> int:
        return flops(problem, _cut(problem, dense, removed))

    # Not a bisection from the top: at high ratios the peer skips the groups that it would empty, and the cost rises.
    ratio = next(
        (ratio for ratio in range(round(first_share * _RATIOS), _RATIOS, 10) if cost(choice(ratio)) <= budget), None
    )
    if ratio is None:
        raise BudgetError(f"Torch-Pruning ({importance}, {scope}) reaches keep={keep} at no pruning ratio.")
    while cost(choice(ratio - 1)) <= budget:
        ratio -= 1

    # Rounding down leaves part of the budget unused. Hand it back: group by group, take the peer's choice at a
    # milder ratio wherever that still fits.
    removed = choice(ratio)
    for milder in range(ratio - 1, ratio // 2, -1):
        for root, _ in removed if widen_early else reversed(removed):
            if cost(removed) >= _CLOSE_ENOUGH * budget:
                return finished(removed)
            wider = tuple({**dict(removed), root: dict(choice(milder)).get(root, ())}.items())
            if cost(removed) < cost(wider) <= budget:
                removed = wider
    return finished(removed)


def _cut(problem: Problem, dense: nn.Module, removed: Removed) -> nn.Module:
    net = copy.deepcopy(dense).eval()
    graph = tp.DependencyGraph().build_dependency(net, problem.example(), forward_fn=problem.raw_outputs)
    graph.load_pruning_history([(*root, list(channels)) for root, channels in removed if channels])
    for module in net.modules():
        if hasattr(module, "qkv"):  # timm's attention reads its sizes from attributes
            module.attn_dim = module.proj.in_features
            module.num_heads = module.attn_dim // module.head_dim
    return net
