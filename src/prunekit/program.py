"""A way of running a model that can be repeated on any copy of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from prunekit.cut import Address
from prunekit.forwards import StopForward
from prunekit.hooks import HookSet
from prunekit.nested import addressed, map_nested, tensors_in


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

    def per_sample(self, model: nn.Module) -> list["Program"]:
        """Ways to run one sample, best first. The last is the whole batch, with `samples` set to its size."""
        step = next((step for step in self.steps if tensors_in((step.args, step.kwargs))), None)
        if step is None:
            return [self]
        example = max(tensors_in((step.args, step.kwargs)), key=lambda tensor: tensor.ndim)
        holders = [value for value in (*step.args, *step.kwargs.values()) if isinstance(value, list | tuple)]
        first = next((value for value in holders if any(item is example for item in value)), ())
        size, leads = _batch_size(self, model, example)
        by_rows = [self._first_of(size, Tensor)] if leads and size > 1 else []
        takes_images = any(isinstance(module, nn.Conv2d) for module in model.modules())
        if first and takes_images and all(isinstance(item, Tensor) and item.ndim == 3 for item in first):
            return [self._first_of(len(first), list | tuple), *by_rows, replace(self, samples=len(first))]
        return [*by_rows, replace(self, samples=size)]

    def _first_of(self, size: int, kind: Any) -> "Program":
        def first(value: Any) -> Any:
            is_batch = value.shape[:1] == (size,) if isinstance(value, Tensor) else len(value) == size
            return value[:1] if is_batch else value

        def cut(value: Any) -> Any:
            return map_nested(first, value, kind)

        steps = [Step(s.target, tuple(map(cut, s.args)), {k: cut(v) for k, v in s.kwargs.items()}) for s in self.steps]
        return Program(tuple(steps))


def _batch_size(program: Program, model: nn.Module, example: Tensor) -> tuple[int, bool]:
    """How many samples `example` holds, and whether they lie along its first axis."""
    if example.ndim < 2 or not len(example):
        return 1, False

    def look(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise StopForward(module, tensors_in((args, kwargs))[0].shape)

    hooks = HookSet()
    for module in model.modules():
        if isinstance(module, _ConvNd | nn.RNNBase | nn.MultiheadAttention):
            hooks.before(module, look)
    try:
        with torch.no_grad():
            program.run(model)
    except StopForward as reached:
        layer, shape = reached.args
        if isinstance(layer, _ConvNd):
            rows = shape[0] if len(shape) == len(layer.kernel_size) + 2 else 1
            if rows % len(example):
                return 1, False
        elif shape[:-1] == example.shape[: len(shape) - 1]:
            if len(shape) == 2:
                return 1, False
            if not layer.batch_first:
                return example.shape[1], False
    except Exception:
        pass  # reported by the run that follows
    finally:
        hooks.remove()
    return len(example), True
