"""Where a model can run on fewer positions: merged tokens, or a smaller image.

Every output must keep its shape. Tokens may be merged only where shuffling them changes nothing.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.sites.trial import SiteTrial, are_close
from prunekit.analysis.sites import RESOLUTION, TOKENS, Site
from prunekit.surgery.edits import MERGED, RESIZED, Edits, edits_of, merges_tokens
from prunekit.surgery.merging import MERGE_PARTS, merged_count
from prunekit.surgery.parent_attributes import key_of

_FEWEST_TOKENS = 16
_MERGE_LEVELS = range(14, MERGE_PARTS // 2 + 1, 2)  # a few large merges lose no more than many small, and are faster
_LOWEST_SCALE, _RESOLUTIONS = 0.35, 10


def token_sites(trial: SiteTrial, others: list[Site]) -> list[Site] | str:
    program = trial.routes[0].program
    if merges_tokens(trial.model):
        return "the model merges tokens already"
    if not any(x.is_floating_point() for x in program.tensors()[:1]) or any(x.is_mask for x in trial.structure.inputs):
        return "the model takes ids or a mask, whose positions would no longer be those of its tokens"
    blocks = [path for path in dict.fromkeys(_blocks(trial)) if path]
    inputs = [
        {path: calls[0][0][0] for path, calls in trial.calls(blocks, each).items() if len(calls) == 1 and calls[0][0]}
        for each in (program, trial.varied(trial.routes[0]).program)
    ]
    sites, special, reason = [], dict[int, int](), "no block takes a batch of tokens"
    for path in blocks:
        x, other = (each.get(path) for each in inputs)
        if not (isinstance(x, Tensor) and x.ndim == 3 and x.is_floating_point() and len(x) == program.samples):
            continue
        if x.shape[1] < _FEWEST_TOKENS:
            continue
        # Class and register tokens come first, and enter the first block the same for every input.
        is_fixed = x.eq(torch.as_tensor(other)).all(2).all(0).tolist()
        count = special.setdefault(x.shape[1], len(list(itertools.takewhile(bool, is_fixed))))
        found = "its blocks are excluded" if path in trial.excluded else _token_site(trial, path, x.shape[1], count)
        if isinstance(found, str):
            reason = found
        else:
            sites.append(found)
    return sites or reason


def _blocks(trial: SiteTrial) -> Iterator[str]:
    """For each residual branch, the innermost module that holds it and its add."""
    for branch in trial.structure.branches:
        paths = [branch.added_in, *(trial.graph.layers[n].module for n in branch.layers if n in trial.graph.layers)]
        names = zip(*(path.split(".") for path in paths), strict=False)
        yield ".".join(same[0] for same in itertools.takewhile(lambda each: len(set(each)) == 1, names))


def _token_site(trial: SiteTrial, path: str, tokens: int, special: int) -> Site | str:
    def shuffle(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        order = torch.randperm(args[0].shape[1] - special, generator=torch.Generator().manual_seed(0)) + special
        return args[0][:, [*range(special), *order.tolist()]], *args[1:]

    levels = [{key_of(path, MERGED): [special + 1, parts]} for parts in _MERGE_LEVELS]
    if tokens - special < _FEWEST_TOKENS // 2 or not trial.keeps_shapes(levels[-1]):
        return "the model needs all its tokens: it returns them, or lays them out as maps or windows"
    shuffled = trial.edited({})
    shuffled.get_submodule(path).register_forward_pre_hook(shuffle)
    routes = [route for route in trial.routes if not route.training]
    if not routes or not all(are_close(trial.outputs(shuffled, x), trial.outputs(trial.model, x)) for x in routes):
        return "the order of the tokens matters, as with relative positions"
    left, sizes = tokens - merged_count(tokens - special, _MERGE_LEVELS[-1]), trial.sizes(trial.edited(levels[-1]))
    # A layer that also runs on other tokens, as on a pooling's query, is priced as if it saved nothing.
    dense = {name: size for name, size in trial.dense_sizes.items() if name in trial.positions}
    fewer = [name for name, size in dense.items() if sizes.get(name, 0) * tokens == size * left]
    if not fewer or any(sizes.get(name, 0) > size for name, size in dense.items()):
        return "the layers behind a block do not run token by token"
    graph, units = trial.graph, trial.graph.layers[fewer[0]].inputs
    channels = np.bincount(graph.group_of[units], minlength=len(graph.groups) + 1)
    channels = channels / np.append(graph.counts(graph.all_alive()), 1)
    return Site(TOKENS, path, [{}, *levels], trial.indices(fewer), [tokens, special], channels=channels)


def resolution_sites(trial: SiteTrial, others: list[Site]) -> list[Site] | str:
    if any(key.endswith(RESIZED) for key in edits_of(trial.model)):
        return "the model resizes its input already"
    first = [trial.graph.layers.get(name) for name, edges in trial.structure.edges.items() if not edges.sources]
    if len(first) != 1 or first[0] is None or (first[0].kind, first[0].rank) != ("conv", 2):
        return "the input is not an image that one convolution reads"
    path = first[0].module
    calls = trial.calls([path], trial.routes[0].program).get(path, [])
    if len(calls) != 1 or not calls[0][0] or calls[0][0][0].ndim != 4:
        return "the input is not a batch of images that one convolution reads"
    height = calls[0][0][0].shape[-2]
    step = 2 ** max(0, round(math.log2(height / _RESOLUTIONS)))
    heights, levels = [height], [Edits()]
    scales = [np.ones(len(trial.dense_sizes))]
    for lower in range((height - 1) // step * step, math.ceil(_LOWEST_SCALE * height) - 1, -step):
        edits = {key_of(path, RESIZED): _simplest_scale(height, lower)}
        if trial.keeps_shapes(edits):
            sizes = trial.sizes(trial.edited(edits))
            heights.append(lower)
            levels.append(edits)
            scales.append(np.array([sizes.get(name, size) / size for name, size in trial.dense_sizes.items()]))
    if len(levels) == 1 or not trial.dense_sizes.keys() <= trial.positions.keys():
        return "the model does not run on a smaller image, or its last layers then give other shapes"
    return [Site(RESOLUTION, path, levels, trial.indices(trial.dense_sizes), heights, np.stack(scales))]


def _simplest_scale(height: int, lower: int) -> list[int]:
    """The smallest numerator and denominator that give the lower height, since the edit's buffer has that shape."""
    scales = ([math.ceil(lower * below / height), below] for below in itertools.count(1))
    return next([above, below] for above, below in scales if height * above // below == lower)
