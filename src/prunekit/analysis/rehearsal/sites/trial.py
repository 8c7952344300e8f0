"""The copy on which sites are tried, on every route that was traced."""

import functools
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis.rehearsal.trial import Route
from prunekit.graph import Graph
from prunekit.graph.tape import record
from prunekit.program import Program
from prunekit.surgery.edits import Edits, edits_of, set_edits
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy, set_mode, working_copy
from prunekit.utils.nested import addressed, tensors_in

_TOLERANCE = 1e-4


class SiteTrial:
    """A copy to rehearse on, whose weights and inputs are varied enough to show any dependence."""

    def __init__(
        self,
        model: nn.Module,
        graph: Graph,
        routes: Sequence[Route],
        excluded: Collection[str],
        tapped: Collection[str],
    ) -> None:
        assert graph.structure is not None
        self.model, self.graph, self.structure = working_copy(model), graph, graph.structure
        self.excluded, self.tapped = excluded, tapped
        self.modules = dict(self.model.named_modules())
        self.positions = {name: position for position, name in enumerate(graph.layers)}
        for parameter in self.model.parameters():
            if parameter.is_floating_point():
                parameter.requires_grad_()
                if parameter.numel() == 1 or not parameter.std() > 1e-4:  # as a new scale, or a table of positions
                    parameter.add_(torch.randn_like(parameter), alpha=0.2)
        self.routes = [self.varied(route) for route in routes]

    def varied(self, route: Route) -> Route:
        """With noise on its first input, which may be all zeros. A mask or a detector's boxes stay what they are."""
        first = next(iter(route.program.tensors()), None)
        if first is None or not first.is_floating_point():
            return route

        def starting_with(values: Tensor) -> Route:
            return route._replace(program=route.program.mapped(lambda x: values if x is first else x))

        # The second stays within the example's range, on which a model may insist.
        for values in (first + torch.rand_like(first), first.lerp(first.mean(), torch.rand_like(first))):
            if self.outputs(self.model, varied := starting_with(values)) is not None:
                return varied
        return route

    def indices(self, layers: Collection[str]) -> np.ndarray:
        return np.array([self.positions[name] for name in layers if name in self.positions], int)

    def edited(self, edits: Edits) -> nn.Module:
        copy = scratch_copy(self.model, share_parameters=True)
        set_edits(copy, edits_of(copy) | edits)
        return copy

    def outputs(self, model: nn.Module, route: Route, *, with_taps: bool = False) -> list[Tensor] | None:
        """What the heads give, and what the route's result and its calls' are. None if it does not run."""
        found: list[Tensor] = []
        heads = [self.graph.layers[name].module for out in self.structure.heads for name in out.layers]
        called = [step.target for step in route.program.steps if isinstance(step.target, str)]
        paths = dict.fromkeys([*heads, *called, *self.tapped] if with_taps else heads)
        set_mode(model, training=route.training)
        with suppress_model_errors(), ExitStack() as hooks, isolated(route.seed):
            for module in (module for path, module in model.named_modules() if path in paths):
                hook = module.register_forward_hook(
                    lambda _, args, out: found.extend(map(Tensor.clone, tensors_in(out)))
                )
                hooks.callback(hook.remove)
            result = route.program.run(model)
            return found + [tensor for address, tensor in addressed(result) if address not in route.cache]
        return None

    def keeps_shapes(self, edits: Edits) -> bool:
        copy = self.edited(edits)
        pairs = zip(self._shapes, (self.outputs(copy, route, with_taps=True) for route in self.routes), strict=True)
        return all(outputs is not None and [x.shape for x in outputs] == shapes for shapes, outputs in pairs)

    @functools.cached_property
    def _shapes(self) -> list[list[torch.Size]]:
        return [[x.shape for x in self.outputs(self.model, route, with_taps=True) or ()] for route in self.routes]

    def sizes(self, model: nn.Module) -> dict[str, int]:
        """How many values each layer gives on the first route."""
        set_mode(model, training=self.routes[0].training)
        calls = record(model, self.routes[0].program).calls
        return {name: sum(call.outputs[0].shape.numel() for call in own) for name, own in calls.items()}

    @functools.cached_property
    def dense_sizes(self) -> dict[str, int]:
        return self.sizes(self.model)

    def calls(self, paths: Collection[str], program: Program) -> dict[str, list[tuple[Any, ...]]]:
        """The arguments and the result of each call of these modules."""
        found: dict[str, list[tuple[Any, ...]]] = {}
        set_mode(self.model, training=self.routes[0].training)
        with ExitStack() as hooks:
            for path in paths:
                keep = functools.partial(lambda path, _, *call: found.setdefault(path, []).append(call), path)
                hooks.callback(self.modules[path].register_forward_hook(keep).remove)
            program.run(self.model)
        return found


def are_close(ours: list[Tensor] | None, theirs: list[Tensor] | None) -> bool:
    if ours is None or theirs is None or [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    pairs = ([x.float().nan_to_num(0, 0, 0) for x in pair] for pair in zip(ours, theirs, strict=True))
    return all((x - y).norm() <= _TOLERANCE * y.norm() for x, y in pairs)
