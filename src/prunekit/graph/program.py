"""A way of running a model that can be repeated on any copy of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunekit.utils.nested import Address, addressed, map_nested


@dataclass(frozen=True)
class Result:
    """Stands for a tensor that an earlier step returned."""

    step: int
    address: Address


@dataclass(frozen=True)
class Weight:
    """Stands for one of the model's own tensors."""

    key: str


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


@dataclass(frozen=True)
class Program:
    """Calls of submodules and the ops between them: what a training step does, without its logging and metrics."""

    steps: tuple[Step, ...]
    samples: int = 1  # how many samples one run handles, once `per_sample` has found out

    @classmethod
    def of(cls, example_input: Any) -> "Program":
        return cls((Step.calling("", example_input),))

    def run(self, model: nn.Module) -> Any:
        """Run on copies of the stored inputs, on the model's device and in its dtype. Returns the last result."""
        like = next((tensor for tensor in model.parameters() if tensor.is_floating_point()), None)
        results: list[dict[Address, Tensor]] = []

        def fetch(value: Tensor | Result | Weight) -> Tensor:
            if isinstance(value, Result):
                return results[value.step][value.address]
            if isinstance(value, Weight):
                path, _, name = value.key.rpartition(".")
                return getattr(model.get_submodule(path), name)
            if like is None:
                return value.detach().clone()
            return value.detach().to(like.device, like.dtype if value.is_floating_point() else None, copy=True)

        output = None
        for step in self.steps:
            args, kwargs = map_nested(fetch, (step.args, step.kwargs), (Tensor, Result, Weight))
            target = model.get_submodule(step.target) if isinstance(step.target, str) else step.target
            output = target(*args, **kwargs)
            results.append(dict(addressed(output)))
        return output

    def mapped(self, function: Callable[[Any], Any], kind: Any = Tensor) -> "Program":
        """With `function` applied to every tensor (or other `kind`) among the steps' arguments."""
        steps = [Step(step.target, *map_nested(function, (step.args, step.kwargs), kind)) for step in self.steps]
        return Program(tuple(steps))

    def input_shapes(self) -> list[list[int]]:
        """The shapes of the first call's tensors, leaving out those in dicts after the first (a detector's targets)."""
        first = self.steps[0]
        found = list(addressed((*first.args, *first.kwargs.values())))
        return [list(t.shape) for at, t in found if at[0] == found[0][0][0] or len(at) == 1]


def does_not_run(shapes: list[list[int]], error: BaseException) -> str:
    """The message for an example input on which the model raised `error`."""
    return (
        f"The model does not run on an input of shape {shapes}: {type(error).__name__}: {error}\n"
        "Give an example_input that `model(...)` accepts: a tensor, a tuple of arguments or a dict of keyword "
        "arguments. A list is one argument, as detectors take it."
    )
