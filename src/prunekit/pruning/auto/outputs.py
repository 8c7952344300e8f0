"""How far a model's outputs are from the dense model's, and how much each layer's outputs count toward that."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from prunekit.graph import Graph
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer
from prunekit.pruning.calibration.passes import LayerPass, SeenCall, choose_path
from prunekit.pruning.calibration.samples import Batch
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.nested import addressed

Outputs = dict[str, list[Tensor]]
_SQUARED_SHARE = 0.1  # beside the divergence: the scores may not be those of one softmax


class OutputError:
    """Compares a model's outputs with the dense model's.

    The outputs are those of the last layers, such as a detector's heads, since what it returns is a loss or a list of
    picked boxes. Where the last layer only adds to a stream of features, they are what the model returns.

    Args:
        calibration: The samples to compare on.
        layers: All of the model's layers.
    """

    def __init__(self, calibration: Calibration, graph: Graph, layers: Sequence[Consumer]) -> None:
        self.calibration = calibration
        layers = [layer for layer in layers if layer.follows_dense]
        read = {name for layer in layers for name in layer.ancestors if name not in layer.layers}
        last = [(name, layer) for layer in layers for name in layer.layers if name not in read]
        self._heads = {
            name: layer.calls
            for name, layer in last
            if name not in layer.shortcuts and not graph.groups_in(graph.layers[name].outputs)
        }
        self._reads_result = len(self._heads) < len(last) or not last
        sums: dict[str, Tensor] = {}
        for batch in calibration if layers else ():  # the step may run on the training path only
            outputs = self._outputs(calibration.dense, batch)
            for name, tensors in outputs.items():
                calibration.cache.put((batch.key, "output", name), tensors)
                for values in (tensor[tensor.isfinite()].cpu().double() for tensor in tensors):
                    found = torch.stack([values.new_tensor(len(values)), values.sum(), values.square().sum()])
                    sums[name] = sums.get(name, 0) + found
        self._spreads: dict[str, float] = {}  # each output's sum of squares about its mean
        for name in calibration.ranks.agree(list(sums)):
            count, total, squares = (self._total(float(x)) for x in sums.get(name, torch.zeros(3)))
            if count and squares:
                spread = squares - total**2 / count
                self._spreads[name] = spread if spread > 1e-5 * squares else squares

    @property
    def has_outputs(self) -> bool:
        return bool(self._spreads)

    def _total(self, value: float) -> float:
        ranks = self.calibration.ranks
        return (
            float(ranks.summed(torch.tensor(value, dtype=torch.float64, device=self.calibration.device)))
            if ranks.size > 1
            else value
        )

    def _outputs(self, model: nn.Module, batch: Batch, watch: "_Gradients | None" = None) -> Outputs:
        found: Outputs = {}

        def visit(seen: SeenCall) -> Tensor:
            output = watch.hooked(seen) if watch and seen.name in watch.sums else seen.output
            if seen.name in self._heads:
                found.setdefault(seen.name, []).append(output.clone())
            return output

        wanted: dict[str, float] = {**dict.fromkeys(watch.sums if watch else (), 0), **self._heads}
        if self._reads_result:
            wanted = dict.fromkeys(wanted, math.inf)
        choose_path(model, training=False)
        result = LayerPass(model, wanted, visit).run(batch, with_gradients=watch is not None)
        for address, tensor in addressed(result) if self._reads_result else ():
            if tensor.is_floating_point() and tensor.ndim:
                found[f"result {address}"] = [tensor]
        return found

    def _pairs(self, model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each output's name, its values and the dense model's, with zeros where those are not finite."""
        for batch in self.calibration if self._spreads else ():
            for name, tensors in self._outputs(model, batch).items():
                stored = self.calibration.cache.get((batch.key, "output", name))
                for output, dense in zip(tensors, stored, strict=False):
                    if name in self._spreads and output.shape == dense.shape:
                        is_finite = (dense := dense.to(output.device)).isfinite()
                        yield name, output.where(is_finite, 0), dense.where(is_finite, 0)

    def _mean(self, errors: Iterable[float]) -> float:
        return self._total(sum(errors) / max(len(self._spreads), 1))

    def squared(self, model: nn.Module) -> float:
        """The squared error of each output over its variance, averaged over the outputs."""
        pairs = self._pairs(model)
        return self._mean(float((output - dense).square().sum()) / self._spreads[name] for name, output, dense in pairs)

    def loss(self, model: nn.Module) -> float:
        """As `squared`; but a head that gives one row of scores a sample is judged mainly by its highest scores.

        Early layers' errors confuse the likely classes, and late layers' spread over all. A square counts both alike.
        """

        def of(name: str, output: Tensor, dense: Tensor) -> float:
            squared = float((output - dense).square().sum()) / self._spreads[name]
            if name not in self._heads or dense.ndim != 2 or dense.shape[1] < 3:
                return squared
            return _SQUARED_SHARE * squared + _divergence(output, dense) / self.calibration.samples

        return self._mean(itertools.starmap(of, self._pairs(model)))

    def output_weights(self, samples: Calibration, widths: dict[str, int]) -> dict[str, Tensor]:
        """For these layers, each output channel's mean squared gradient along random directions of the outputs.

        Layers that no gradient reaches are left out.
        """
        watch = _Gradients(widths, samples.device)
        for batch in samples if self._spreads else ():
            with suppress_model_errors(RuntimeError), torch.inference_mode(False), torch.enable_grad():
                outputs, generator = self._outputs(samples.dense, batch, watch), torch.Generator()
                generator.manual_seed(int(batch.seeds[0]))
                terms = [
                    (tensor * torch.randn(tensor.shape, generator=generator).to(tensor)).sum() / math.sqrt(spread)
                    for name, spread in self._spreads.items()
                    for tensor in outputs.get(name, ())
                ]
                if terms:  # a model that has no gradient in eval mode raises
                    torch.autograd.grad(torch.stack(terms).sum(), watch.anchor)
        samples.ranks.add_up(*watch.sums.values())
        return {name: sums for name, sums in watch.sums.items() if sums.any()}


def _divergence(output: Tensor, dense: Tensor) -> float:
    """The rows' summed KL divergence, at a temperature that follows their spread, over that of uniform scores."""
    temperature = (dense.std(1, keepdim=True) / 2).clamp(min=1e-12)
    ours, theirs = (output / temperature).log_softmax(1), (dense / temperature).log_softmax(1)
    of_uniform = (theirs.exp() * theirs).sum(1) + math.log(dense.shape[1])
    return float(((theirs.exp() * (theirs - ours)).sum(1) / of_uniform).where(of_uniform > 1e-3, 0).sum())


class _Gradients:
    def __init__(self, widths: dict[str, int], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.anchor = torch.zeros((), device=device, requires_grad=True)  # the weights may all be frozen
            self.sums = {name: torch.zeros(width, device=device) for name, width in widths.items()}

    def hooked(self, seen: SeenCall) -> Tensor:
        output = seen.output + self.anchor
        output.register_hook(functools.partial(self._add, seen.name, seen.call.channel_axis))
        return output

    def _add(self, name: str, axis: int, gradient: Tensor) -> None:
        squares = gradient.movedim(axis, 0).reshape(gradient.shape[axis], -1).square().mean(1)
        self.sums[name] += squares.nan_to_num(0, 0, 0).to(self.sums[name])
