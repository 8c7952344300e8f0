"""How far a model's outputs are from the dense model's, and how much each layer's outputs count toward that."""

import contextlib
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunekit.graph import Graph
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.layer_inputs import Consumer
from prunekit.pruning.calibration.passes import LayerPass, SeenCall, choose_path
from prunekit.pruning.calibration.samples import Batch
from prunekit.utils.nested import addressed

Outputs = dict[str, list[Tensor]]


class OutputError:
    """The squared error of each output over its variance, averaged over the outputs.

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
        self._names: dict[tuple[int, int], list[str]] = {}
        sums: dict[str, Tensor] = {}
        for batch in calibration:
            outputs = self._outputs(calibration.dense, batch)
            self._names[batch.key] = list(outputs)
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

    def __call__(self, model: nn.Module) -> float:
        errors = dict.fromkeys(self._spreads, 0.0)
        for batch in self.calibration if errors else ():
            for name, tensors in self._outputs(model, batch).items():
                for output, dense in zip(
                    tensors, self.calibration.cache.get((batch.key, "output", name)), strict=False
                ):
                    if name in errors and output.shape == dense.shape:
                        dense = dense.to(output.device)
                        errors[name] += float((output - dense).where(dense.isfinite(), 0).square().sum())
        return self._total(sum(error / self._spreads[name] for name, error in errors.items()) / max(len(errors), 1))

    def output_weights(self, samples: Calibration, widths: dict[str, int]) -> dict[str, Tensor]:
        """For these layers, each output channel's mean squared gradient along random directions of the outputs.

        Layers that no gradient reaches are left out.
        """
        watch = _Gradients(widths, samples.device)
        for batch in samples if self._spreads else ():
            with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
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
