"""A way of running a model that can be repeated on any copy of it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunekit.utils.computed_weights import computed_weights
from prunekit.utils.nested import Address, addressed, map_nested, tensors_in
from prunekit.utils.ops import OpMode


@dataclass(frozen=True)
class Result:
    """Stands for a tensor that an earlier step returned."""

    step: int
    address: Address


@dataclass(frozen=True)
class Weight:
    """Stands for one of the model's own tensors."""

    key: str


_INPUTS = (Tensor, Result, Weight)
Results = Mapping[int, Mapping[Address, Tensor]] | Sequence[Mapping[Address, Tensor]]  # by step


@dataclass(frozen=True)
class Step:
    target: str | Callable[..., Any]  # a module's path, or a torch function
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    weights: frozenset[str] = frozenset()  # of the layers that it ran when it was recorded
    learns: bool = False  # whether any of those got a gradient

    @classmethod
    def calling(cls, path: str, example_input: Any) -> "Step":
        if isinstance(example_input, Mapping):
            return cls(path, (), dict(example_input))
        return cls(path, example_input if isinstance(example_input, tuple) else (example_input,))

    def arguments(
        self, model: nn.Module, results: Results, given: Callable[[Tensor], Tensor] = lambda tensor: tensor
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its `(args, kwargs)` for `model`, after steps that had these `results`. Stored tensors pass `given`."""

        def fetch(value: Tensor | Result | Weight) -> Tensor:
            if isinstance(value, Result):
                return results[value.step][value.address]
            if isinstance(value, Weight):
                path, _, name = value.key.rpartition(".")
                return getattr(model.get_submodule(path), name)
            return given(value)

        return map_nested(fetch, (self.args, self.kwargs), _INPUTS)


@dataclass(frozen=True)
class Program:
    """Calls of submodules and the ops between them: what a training step does, without its logging and metrics."""

    steps: tuple[Step, ...]
    samples: int = 1  # how many samples one run handles, once `per_sample` has found out
    counted: Tensor | None = None  # the positions of the last layer's output that the step's loss counted, if known

    @classmethod
    def of(cls, example_input: Any) -> "Program":
        return cls((Step.calling("", example_input),))

    def run(self, model: nn.Module) -> Any:
        """Run on copies of the stored inputs, on the model's device and in its dtype. Returns the last result.

        An input that was given on the CPU beside others on an accelerator stays there, as a sequence's lengths must.
        """
        with computed_weights(model):
            return self._run(model)

    def _run(self, model: nn.Module) -> Any:
        like = next((tensor for tensor in model.parameters() if tensor.is_floating_point()), None)
        results: list[dict[Address, Tensor]] = []

        def copied(value: Tensor, cpu_stays: bool) -> Tensor:
            if like is None:
                return value.detach().clone()
            device = value.device if cpu_stays and value.is_cpu else like.device
            return value.detach().to(device, like.dtype if value.is_floating_point() else None, copy=True)

        output, is_placed = None, not all(tensor.is_cpu for tensor in self.tensors())
        for step in self.steps:
            given = [value for _, value in addressed((step.args, step.kwargs), _INPUTS)]
            # A call whose inputs are all on the CPU is an example that was never moved.
            cpu_stays = is_placed and not all(isinstance(value, Tensor) and value.is_cpu for value in given)
            args, kwargs = step.arguments(model, results, partial(copied, cpu_stays=cpu_stays))
            target = model.get_submodule(step.target) if isinstance(step.target, str) else step.target
            moves_all = not cpu_stays and like is not None and not like.is_cpu
            with _LengthsOnCpu() if moves_all and any(map(_may_be_lengths, given)) else nullcontext():
                output = target(*args, **kwargs)
            results.append(dict(addressed(output)))
        return output

    def tensors(self) -> list[Tensor]:
        """The stored inputs of all steps, in order."""
        return tensors_in([(step.args, step.kwargs) for step in self.steps])

    def mapped(self, function: Callable[[Any], Any], kind: Any = Tensor) -> "Program":
        """With `function` applied to every tensor (or other `kind`) among the steps' arguments."""
        new = (map_nested(function, (step.args, step.kwargs), kind) for step in self.steps)
        pairs = zip(self.steps, new, strict=True)
        return Program(tuple(replace(step, args=args, kwargs=kwargs) for step, (args, kwargs) in pairs))

    def input_shapes(self) -> list[list[int]]:
        """The shapes of the first call's tensors, leaving out those in dicts after the first (a detector's targets)."""
        first = self.steps[0]
        found = list(addressed((*first.args, *first.kwargs.values())))
        return [list(t.shape) for at, t in found if at[0] == found[0][0][0] or len(at) == 1]


def _may_be_lengths(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()


class _LengthsOnCpu(OpMode):
    """Inputs that all came on the CPU, as a DataLoader's do, cannot tell which must stay. Packing gets them back."""

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "pack_padded_sequence":
            args = (args[0], args[1].cpu(), *args[2:])
        return function(*args, **kwargs)


def does_not_run(shapes: list[list[int]], error: BaseException) -> str:
    """The message for an example input on which the model raised `error`."""
    return (
        f"The model does not run on an input of shape {shapes}: {type(error).__name__}: {error}\n"
        "Give an example_input that `model(...)` accepts: a tensor, a tuple of arguments or a dict of keyword "
        "arguments. A list is one argument, as detectors take it."
    )
