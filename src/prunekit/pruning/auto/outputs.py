"""How far a model's outputs are from the dense model's, and how much each layer's outputs count toward that."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.graph import Graph
from prunekit.graph.groups import Layer
from prunekit.graph.structure import Output
from prunekit.graph.tape import Node, Source, Value, Visitor, record
from prunekit.pruning.auto.agreement import Predictions, class_axes, returns_objects
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.readers import Survey
from prunekit.pruning.calibration.replay import Replay
from prunekit.pruning.calibration.samples import Batch, choose_path
from prunekit.pruning.calibration.store import Stored
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated
from prunekit.utils.nested import Address

Name = str | Address  # of a head, or of a tensor in the model's result
Key = tuple[Name, int]  # with the number of the head's call

_SQUARED_SHARE = 0.1  # beside the divergence: the scores may not be those of one softmax
_FEWEST_PREDICTIONS = 8  # of which a share is given
_MOST_VALUES = 2**16  # of one output for one sample; more are sampled
_FEWEST_TOKENS = 8  # of a sample, however large the vocabulary


class _Outputs(Visitor):
    """Takes from one pass the outputs that are compared, each thinned to a size that can be kept."""

    def __init__(self, error: "OutputError", batch: Batch) -> None:
        self.error, self.samples, self.wants_result = error, len(batch.seeds), error.reads_result
        self.real = batch.real
        self.found: dict[Key, Tensor] = {}
        self.predictions = Predictions()

    def wants(self, node: Node) -> Sequence[Value]:
        return node.outputs if node.layer in self.error.heads else ()

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> Tensor | None:
        name, output, is_map = node.layer or "", tensors[node.outputs[0]], "conv" in node.op
        key, rows = (name, node.number), self._real_rows(output, node.source, is_map)
        if name in self.error.vocabularies:
            rows = output.flatten(0, -2) if rows is None else rows
            wanted = self.samples * max(_MOST_VALUES // rows.shape[1], _FEWEST_TOKENS)
            self.found[key] = rows[:: math.ceil(len(rows) / wanted) or 1].clone()
        else:
            self.found[key] = self._thinned(output if rows is None else rows.flatten())
        if axis := self.error.class_axes.get(name):
            self.predictions.classes[key] = output.argmax(axis) if rows is None else rows.argmax(1)
        return None

    def see_result(self, tensors: Mapping[Address, Tensor]) -> None:
        for address in filter(self.error.returned.__contains__, tensors):
            rows = self._real_rows(tensors[address], None, self.error.returned[address] == "maps")
            self.found[address, 0] = self._thinned(tensors[address] if rows is None else rows.flatten())
        for address in tensors.keys() & self.error.class_axes.keys():
            self.predictions.classes[address, 0] = tensors[address].argmax(1)
        if self.error.has_objects:
            self.predictions.take_objects(tensors)

    def _real_rows(self, tensor: Tensor, stream: Source | None, is_map: bool) -> Tensor | None:
        """As (real position, channel). None if it has no padding."""
        if not self.real.masks or tensor.ndim < 2:
            return None
        if is_map:
            tensor = tensor.movedim(1, -1)
        elif tensor.ndim == 3 and len(tensor) != self.samples:
            tensor = tensor.transpose(0, 1)
        if len(tensor) % self.samples:
            return None
        is_map &= len(tensor) == self.samples
        grid = tensor.shape[1:-1] if is_map else [tensor.shape[:-1].numel() // self.samples]
        real = self.real.at(stream, grid, is_map=is_map)
        return None if real is None else tensor.flatten(0, -2)[real.flatten()]

    def _thinned(self, tensor: Tensor) -> Tensor:
        step = tensor.numel() // (self.samples * _MOST_VALUES) + 1
        if step == 1 or len(tensor) == self.samples == tensor.shape[:-1].numel():
            return tensor.clone()
        step = next(each for each in itertools.count(step) if math.gcd(each, tensor.numel()) == 1)
        return tensor.flatten()[::step].clone()

    def is_done(self) -> bool:
        return not self.wants_result and all(
            (name, calls - 1) in self.found for name, calls in self.error.heads.items()
        )


class OutputError:
    """Compares the outputs that matter with the dense model's, on some samples.

    Args:
        with_predictions: Also keep what `compare` needs for the agreement.

    Attributes:
        heads: The last layers whose outputs are compared, and how often each runs.
        vocabularies: Those of them that score the model's words at each token.
        returned: The kind of each tensor in the model's result that is compared, by its address.
    """

    def __init__(
        self, calibration: Calibration, graph: Graph, survey: Survey, *, with_predictions: bool = False
    ) -> None:
        self.calibration = calibration
        outputs, edges = comparable_outputs(graph, survey), survey.structure.edges
        self.heads = {out.layers[0]: edges[out.layers[0]].calls for out in outputs if out.address is None}
        self.returned = {out.address: out.kind for out in outputs if out.address is not None}
        at_tokens = (out.layers[0] for out in outputs if out.address is None and out.kind == "tokens")
        layers = {name: graph.layers[name] for name in at_tokens if name in graph.layers}
        self.vocabularies = {name for name, layer in layers.items() if _scores_words(layer, calibration.dense)}
        self._rows: dict[Name, float] = {}
        self.has_objects = with_predictions and returns_objects(survey.structure)
        has_classes = with_predictions and not self.has_objects
        self.class_axes = class_axes(survey.structure, outputs) if has_classes else {}
        self.reads_result = bool(self.returned or self.has_objects or self.class_axes.keys() - self.heads.keys())
        self.rules = survey.rules._replace(last_calls={} if self.reads_result else self.heads)
        self._dense: dict[Batch, tuple[dict[Key, Stored], Predictions]] = {}
        self._spreads = self._keep_dense_outputs() if outputs else {}

    @property
    def can_tell(self) -> bool:
        """Whether there is any output to compare."""
        return bool(self._spreads)

    def _keep_dense_outputs(self) -> dict[Name, float]:
        """Returns each output's sum of squares about its mean, where it has any."""
        sums: dict[Name, np.ndarray] = defaultdict(lambda: np.zeros(4))
        for batch, seen in self._round(self.replay(self.calibration.dense)):
            self._dense[batch] = {key: self.calibration.store.put(x) for key, x in seen.found.items()}, seen.predictions
            for (name, _), tensor in seen.found.items():
                values = (values := tensor.cpu())[values.isfinite()].double()
                sums[name] += len(values), float(values.sum()), float(values @ values), len(tensor)
        by_rank, spreads = self.calibration.ranks.gathered(dict(sums)), {}
        for name in dict.fromkeys(name for own in by_rank for name in own):
            count, total, squares, self._rows[name] = np.sum([own[name] for own in by_rank if name in own], 0).tolist()
            if count and squares:
                spread = squares - total**2 / count
                spreads[name] = spread if spread > 1e-5 * squares else squares
        return spreads

    def replay(self, model: nn.Module) -> Replay:
        """What runs a model on these samples."""
        return Replay(model, self.calibration, self.rules)

    def _round(self, replay: Replay, changing: Collection[str] | None = None) -> Iterator[tuple[Batch, _Outputs]]:
        return replay.round(functools.partial(_Outputs, self), changing=changing)

    def _pairs(self, batch: Batch, seen: _Outputs) -> Iterator[tuple[Name, Tensor, Tensor]]:
        """Each output's name, its values and the dense model's, with zeros where those are not finite."""
        for key, stored in self._dense[batch][0].items():
            if (
                key in seen.found
                and key[0] in self._spreads
                and (dense := stored.load()).shape == seen.found[key].shape
            ):
                is_finite = dense.isfinite()
                yield key[0], seen.found[key].where(is_finite, 0), dense.where(is_finite, 0)

    def _mean(self, errors: list[Tensor]) -> float:
        own = float(torch.stack(errors).sum()) if errors else 0.0
        return sum(self.calibration.ranks.gathered(own)) / max(len(self._spreads), 1)

    @isolated()
    def compare(self, model: nn.Module) -> tuple[float | None, float | None, float]:
        """How far the outputs have moved, the share of the predictions that are unchanged, if any, and the `loss`.

        The first is each output's error over its spread, as root mean squares, averaged over the outputs.
        """
        if not self._spreads:
            return None, None, 0.0
        errors, losses, counts = [], [], np.zeros(2, int)
        for batch, seen in self._round(self.replay(model)):
            for name, ours, dense in self._pairs(batch, seen):
                errors.append((ours - dense).square().sum() / self._spreads[name])
                losses.append(self._loss(name, ours, dense))
            counts += seen.predictions.unchanged(self._dense[batch][1])
        same, total = np.sum(self.calibration.ranks.gathered(counts), 0).tolist()
        agreement = same / total if total >= _FEWEST_PREDICTIONS else None
        return math.sqrt(self._mean(errors)), agreement, self._mean(losses)

    def loss(self, replay: Replay, changing: Collection[str] | None = None) -> float:
        """Each output's squared error over its variance; a row of scores a sample is judged mainly by its highest.

        Early layers' errors confuse the likely classes, and late layers' spread over all. A square counts both alike.
        """
        if not self._spreads:
            return 0.0
        passes = self._round(replay, changing)
        return self._mean([self._loss(*pair) for batch, seen in passes for pair in self._pairs(batch, seen)])

    def _loss(self, name: Name, output: Tensor, dense: Tensor) -> Tensor:
        squared = (output - dense).square().sum() / self._spreads[name]
        if name not in self.heads or dense.ndim != 2 or dense.shape[1] < 3:
            return squared
        if name in self.vocabularies:
            ours, theirs = output.log_softmax(1), dense.log_softmax(1)
            return (theirs.exp() * (theirs - ours)).sum().clamp(min=0) / self._rows[name]
        return _SQUARED_SHARE * squared + _divergence(output, dense) / self._rows[name]

    def output_weights(self, samples: Calibration, graph: Graph, widths: dict[str, int]) -> dict[str, Tensor]:
        """For these layers, each output channel's mean squared gradient along random directions of the outputs.

        Layers that no gradient reaches are left out.
        """
        if not (self._spreads and widths):
            return {}
        sums = {name: torch.zeros(width, device=samples.device) for name, width in widths.items()}
        choose_path(samples.dense, training=False)
        for batch in samples:
            # A model that has no gradient in eval mode raises.
            with suppress_model_errors(RuntimeError), isolated(batch.seed), torch.enable_grad():
                outputs, generator = _Gradients(self, batch, graph, sums), torch.Generator()
                record(samples.dense, batch.program(), outputs, outputs.is_complete)
                generator.manual_seed(int(batch.seeds[0]))
                terms = [
                    (tensor * _direction(tensor, generator, name in self.vocabularies)).sum() / math.sqrt(spread)
                    for (name, _), tensor in outputs.found.items()
                    if (spread := self._spreads.get(name))
                ]
                if terms:
                    torch.autograd.grad(torch.stack(terms).sum(), outputs.anchor)
        samples.ranks.add_up(*sums.values())
        is_reached = torch.stack([own.any() for own in sums.values()]).tolist()
        return dict(itertools.compress(sums.items(), is_reached))


def comparable_outputs(graph: Graph, survey: Survey) -> list[Output]:
    """The outputs that matter, that keep their width, and whose rows are the same in every model."""
    structure = survey.structure

    def is_comparable(output: Output) -> bool:
        layers = [graph.layers[name] for name in output.layers if name in graph.layers]
        keeps_width = output.address is not None or not any(graph.groups_in(layer.outputs) for layer in layers)
        return keeps_width and not any(structure.edges[name].is_routed for name in output.layers)

    found = list(filter(is_comparable, structure.outputs))
    # Where experts are the last layers, their router alone would be left to judge by.
    if found and not (structure.is_steered and any(structure.edges[name].is_routed for name in structure.last_layers)):
        return found
    return [out for out in structure.returned if out.kind != "cache" and out.layers and out.shape]


def _scores_words(head: Layer, model: nn.Module) -> bool:
    """Whether it has an output for about each row of an embedding. A forecast can be wider than its input too."""
    tables = (module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    width = len(head.outputs)
    return width > len(head.inputs) and any(math.isclose(width, rows, rel_tol=0.1) for rows in tables)


def _direction(output: Tensor, generator: torch.Generator, is_vocabulary: bool) -> Tensor:
    """A random one. Over a vocabulary it follows the KL divergence, which few of the words take part in."""
    noise = torch.randn(output.shape, generator=generator).to(output)
    if not is_vocabulary:
        return noise
    likelihoods = output.detach().softmax(1)
    noise *= likelihoods.sqrt()
    return (noise - likelihoods * noise.sum(1, keepdim=True)) * output.shape[1] ** 0.5


def _divergence(output: Tensor, dense: Tensor) -> Tensor:
    """The rows' summed KL divergence, at a temperature that follows their spread, over that of uniform scores."""
    temperature = (dense.std(1, keepdim=True) / 2).clamp(min=1e-12)
    ours, theirs = (output / temperature).log_softmax(1), (dense / temperature).log_softmax(1)
    of_uniform = (theirs.exp() * theirs).sum(1) + math.log(dense.shape[1])
    return ((theirs.exp() * (theirs - ours)).sum(1) / of_uniform).where(of_uniform > 1e-3, 0).sum()


class _Gradients(_Outputs):
    """Also adds to `sums` the squared gradients that later reach these layers' outputs."""

    def __init__(self, error: OutputError, batch: Batch, graph: Graph, sums: dict[str, Tensor]) -> None:
        super().__init__(error, batch)
        self.graph, self.sums = graph, sums
        self.anchor = torch.zeros((), device=batch.seeds.device, requires_grad=True)  # the weights may all be frozen

    def wants(self, node: Node) -> Sequence[Value]:
        return node.outputs if node.layer in self.sums else super().wants(node)

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> Tensor:
        output = tensors[node.outputs[0]]
        if node.layer in self.sums:
            output = output + self.anchor
            output.register_hook(
                functools.partial(_add_squares, self.sums[node.layer], self.graph.layers[node.layer].rank)
            )
        if node.layer in self.error.heads:
            super().visit(node, {node.outputs[0]: output})
        return output

    def is_complete(self, _: object) -> bool:
        return self.is_done()


def _add_squares(sums: Tensor, rank: int, gradient: Tensor) -> None:
    squares = gradient.movedim(-rank - 1, 0).reshape(len(sums), -1).square().mean(1)
    sums += squares.nan_to_num(0, 0, 0).to(sums)
