"""Each layer's time as a function of its widths, fitted to profiles of the whole model at other widths.

A layer takes `a + b * inputs + c * outputs + d * inputs * outputs`, with no coefficient below zero. Its widths are
first rounded up to a step, since kernels work on blocks of channels: in the product alone, or in every term where a
runtime keeps its tensors padded between layers.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prunekit.graph import Graph

PROFILED_RUNS = 4  # after one to warm up
Table = dict[str, Any]  # "layers": by weight key, its two steps and its four coefficients; "fixed": the other seconds

_NO_STEPS = 1, 1  # of the linear terms, and of the product
_STEPS = (_NO_STEPS, *((linear, step) for step in (8, 16, 32, 64) for linear in (step, 1)))
_CLEAR_GAIN = 0.95  # a wider step must leave less than this share of the error
_TERMS = np.array(list(itertools.product((0.0, 1.0), repeat=4))[1:])


class TimedOp(NamedTuple):
    weight: str | None  # the key of the layer's weight, if it reads one
    is_product: bool  # a convolution or a matrix product
    seconds: float

    @property
    def is_layer(self) -> bool:
        return self.is_product or self.weight is not None


class Profile(NamedTuple):
    """The seconds of one forward pass, divided among the layers.

    Attributes:
        layers: By the key of a layer's weight: the layer, and the norms, activations, pooling or attention that follow
            it and so have its width. What comes before the first layer is under "".
        postprocessing: All that follows the last layer, such as box decoding and NMS.
    """

    layers: dict[str, float]
    postprocessing: float

    @property
    def postprocessing_share(self) -> float:
        total = self.postprocessing + sum(self.layers.values())
        return self.postprocessing / total if total else 0.0


def profile_of(runs: Iterable[Sequence[TimedOp]]) -> Profile:
    """A profile of each op's shortest time, since whatever else the machine does can only add to it."""
    *others, ops = runs
    seconds = np.min([[op.seconds for op in run] for run in (*others, ops) if len(run) == len(ops)], axis=0).tolist()
    end = max((index + 1 for index, op in enumerate(ops) if op.is_layer), default=len(ops))
    layers: dict[str, float] = defaultdict(float)
    layer = ""
    for op, taken in zip(ops[:end], seconds, strict=False):
        layer = op.weight or layer
        layers[layer] += taken
    return Profile(dict(layers), sum(seconds[end:]))


class _Widths:
    """The input and output channels of the layers with these weights, from the groups' counts."""

    def __init__(self, graph: Graph, weights: Sequence[str]) -> None:
        layers = {layer.weight: layer for layer in graph.layers.values()}
        sizes = np.append(graph.counts(graph.all_alive()), 1)
        self.per_unit = np.zeros((2, len(weights), len(sizes)))
        for index, layer in enumerate(map(layers.__getitem__, weights)):
            # A grouped convolution loses whole groups, so its time follows one side only.
            for side, units in enumerate((layer.inputs if layer.groups == 1 else np.zeros(1, int), layer.outputs)):
                self.per_unit[side, index] = np.bincount(graph.group_of[units], minlength=len(sizes)) / sizes
        self.traced = np.maximum(self.per_unit @ sizes, 1)

    def terms(self, counts: np.ndarray, steps: Any) -> np.ndarray:
        """One row of four for each layer."""
        channels = self.per_unit @ np.append(counts, 1)
        linear, product = (np.ceil(channels / step - 1e-9) * step / self.traced for step in steps)
        return np.stack([np.ones_like(linear[0]), *linear, product[0] * product[1]], axis=-1)


def fit(graph: Graph, counts: Sequence[np.ndarray], profiles: Sequence[Profile]) -> Table:
    """The table that best explains the profile at each of `counts`."""
    kinds = {layer.weight: layer.kind for layer in graph.layers.values()}
    weights = [key for key in kinds if all(profile.layers.get(key) for profile in profiles)]
    fixed = float(np.median([sum(t for key, t in p.layers.items() if key not in weights) for p in profiles]))
    if not weights:
        return {"layers": {}, "fixed": fixed}
    widths = _Widths(graph, weights)
    seconds = np.array([[profile.layers[key] for profile in profiles] for key in weights])
    terms = {step: np.stack([widths.terms(each, step) for each in counts], axis=1) for step in _STEPS}
    closest = min(terms.values(), key=lambda each: _nonnegative_fit(each, seconds)[1].sum())
    seconds = seconds / _drift(closest, seconds)
    fits = {step: _nonnegative_fit(terms[step], seconds) for step in _STEPS}
    layers: dict[str, list[float]] = {}
    for kind in set(kinds.values()):
        rows = [row for row, key in enumerate(weights) if kinds[key] == kind]
        errors = {step: fits[step][1][rows].round(9) @ seconds[rows].mean(axis=1) for step in _STEPS}
        step = min(_STEPS, key=lambda step: errors[step] * (_CLEAR_GAIN if step == _NO_STEPS else 1))
        layers |= {weights[row]: [*step, *fits[step][0][row].tolist()] for row in rows}
    return {"layers": {key: layers[key] for key in weights}, "fixed": fixed}


def _drift(terms: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """How slow the machine was during each profile: what all its layers are off by together."""
    drift = np.ones(seconds.shape[1])
    if len(seconds) <= 4:
        return drift
    for _ in range(3):
        expected = np.einsum("lpt,lt->lp", terms, _nonnegative_fit(terms, seconds / drift)[0])
        drift = np.median(seconds / expected, axis=0)
    return drift / np.median(drift)


def _nonnegative_fit(terms: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's coefficients, and their squared relative error: the best of all the subsets of the four terms."""
    scaled = (terms / seconds[..., None])[:, None] * _TERMS[:, None]  # by layer, subset, profile and term
    coefficients = np.linalg.pinv(scaled, 1e-9).sum(axis=-1) * _TERMS
    errors = np.square(np.einsum("lspt,lst->lsp", scaled, coefficients) - 1).sum(axis=-1)
    errors[(coefficients < 0).any(axis=-1)] = np.inf
    best = np.arange(len(errors)), errors.argmin(axis=1)
    return coefficients[best], errors[best]


def seconds_by(table: Table, graph: Graph) -> Callable[..., float]:
    """The sum over the layers, as a function of the counts and of `CostModel`'s `scales`."""
    layers: Mapping[str, Sequence[float]] = table["layers"]
    widths, rows = _Widths(graph, list(layers)), np.array(list(layers.values())).reshape(-1, 6)
    steps, coefficients = rows[:, :2].T, rows[:, 2:].copy()
    # Where no slope shows through the noise, a narrower layer is still the better guess.
    coefficients[:, 3] += 1e-3 * coefficients.sum(axis=1)
    positions = {layer.weight: position for position, layer in enumerate(graph.layers.values())}
    own = [positions[key] for key in layers]

    def seconds(counts: np.ndarray, scales: np.ndarray | None = None) -> float:
        terms = widths.terms(counts, steps)
        if scales is not None:  # a launch takes as long for few positions as for many
            terms[:, 0] *= scales[own] > 0
            terms[:, 1:] *= scales[own, None]
        return table["fixed"] + float(np.vdot(terms, coefficients))

    return seconds
