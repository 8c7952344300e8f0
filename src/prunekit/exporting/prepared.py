"""The copy of a model that is exported, with its example input and the axes of that input that may vary."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.checkpoint import plan_entry
from prunekit.checkpoint.plan import Plan
from prunekit.errors import ExportError
from prunekit.exporting.free_axes import FreeAxis, Sizes, at_sizes, find_free_axes
from prunekit.exporting.result import Shape
from prunekit.graph.samples import describe_inputs, per_sample
from prunekit.program import Program, Step, does_not_run
from prunekit.utils.failures import raise_machine_failure, suppress_model_errors
from prunekit.utils.forwards import has_forward
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.nested import addressed, map_nested, tensors_in
from prunekit.utils.torch_compat import is_compile_wrapper, own_children, uncompiled

BATCH, SIZE = "batch", "size"
Free = Collection[str]  # which of the two a file leaves open: the batch size, and the other sizes that may vary


def has_torchscript(model: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def metadata(model: nn.Module, example_input: Any, classes: Sequence[str] | None) -> str:
    """The format version and the plan, as every export stores them under `ENTRY`."""
    with isolated():
        shapes = per_sample(Program.of(example_input), scratch_copy(model).eval())[0].input_shapes()
    return json.dumps(plan_entry(Plan.of(model, shapes)) | ({"classes": list(classes)} if classes else {}))


def _deployable(model: nn.Module, device: str | None) -> nn.Module:
    """A copy in eval mode and float32, without `torch.compile`'s wrappers."""

    def converted(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):  # listed a second time, as an RNN does
            return tensor
        return _compact(tensor.to(device, torch.float32 if tensor.is_floating_point() else None))

    holder = nn.ModuleList([scratch_copy(model)])
    for parent in list(holder.modules()):
        for name, child in own_children(parent).items():
            if child is not None and is_compile_wrapper(child):
                own_children(parent)[name] = uncompiled(child)
    with torch.inference_mode(False):
        holder.to(device).float().eval()
        for tensor in (*holder.parameters(), *holder.buffers()):
            tensor.data = _compact(tensor.data)
        for module in holder.modules():  # `to` passes over the tensors that are plain attributes
            plain = {name: value for name, value in vars(module).items() if isinstance(value, Tensor | list | tuple)}
            vars(module).update(map_nested(converted, plain))
    return holder[0]


def _compact(tensor: Tensor) -> Tensor:
    """A slice would take all of its storage into a file, and that may be a data set."""
    is_slice = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_slice else tensor


class PreparedModel:
    """A model with its example. Inputs travel as a flat list of tensors; all other arguments are constants.

    Args:
        device: Where the model runs, or None for where it is. Its inputs and outputs are on the CPU.
    """

    def __init__(self, model: nn.Module, example_input: Any, device: str | None = "cpu") -> None:
        if not has_forward(model):
            raise ExportError(
                f"{type(model).__name__} has no forward method, so there is nothing to export. "
                "Give it one, or export the network inside it."
            )
        self.model, self._call = _deployable(model, device), Step.calling("", example_input)
        # The model that is exported never runs, so that nothing it would keep of an input gets into a file.
        self._running = scratch_copy(self.model, share_parameters=True)
        self.positionals = len(self._call.args)
        self.keywords = [name for name, value in self._call.kwargs.items() if tensors_in(value)]
        found = list(addressed({**dict(enumerate(self._call.args)), **self._call.kwargs}))
        if not found:
            raise ExportError(f"The example input holds no tensor: it is a {type(example_input).__name__}.")
        with torch.inference_mode(False):
            self.example = [t.detach().to("cpu", torch.float32 if t.is_floating_point() else None) for _, t in found]
            self.example = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self.example]
        try:
            self.output = self.run(self.example)
        except Exception as error:
            raise_machine_failure(error)
            raise ExportError(does_not_run([list(t.shape) for t in self.example], error)) from error
        results = [address for address, _ in addressed(self.output)]
        if not results:
            raise ExportError(f"The model returns no tensor in eval mode, but a {type(self.output).__name__}.")
        self.is_detector = isinstance(self.output, list | tuple) and all(map(is_detections, self.output))
        names = _unique(
            [_name(address, "image" if self.is_detector else "input") for address, _ in found]
            + [_name(address, "output") for address in results]
        )
        self.input_names, self.output_names = names[: len(found)], names[len(found) :]

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(tensors)
        return map_nested(lambda _: next(supply), (self._call.args, self._call.kwargs))

    def run(self, tensors: Sequence[Tensor]) -> Any:
        with isolated():
            return map_nested(Tensor.cpu, Program((Step("", *self.arguments(tensors)),)).run(self._running))

    def takes(self, sizes: Sizes) -> bool:
        with suppress_model_errors():
            self.run(at_sizes(self.example, sizes))
            return True
        return False

    @cached_property
    def batch_axis(self) -> FreeAxis | None:
        with isolated():
            inputs = describe_inputs(Program((Step("", *self.arguments(self.example)),)), self._running)
        positions = [(index, each.batch_axis) for index, each in enumerate(inputs) if each.batch_axis is not None]
        if not positions:
            return None
        index, axis = positions[0]
        return FreeAxis("batch", tuple(positions), inputs[index].shape[axis], (2, 1))

    @cached_property
    def size_axes(self) -> list[FreeAxis]:
        """The axes but the batch that the model lets vary. Finding them takes a few passes for each."""
        example = dict(zip(self.input_names, self.example, strict=True))
        if self.is_detector:  # it resizes its images itself
            sides = [(index, x.ndim - at) for index, x in enumerate(self.example) if x.ndim > 2 for at in (2, 1)]
            return find_free_axes(example, sides, lambda sizes: True)
        batch = self.batch_axis.positions if self.batch_axis else ()
        every = [(index, axis) for index, tensor in enumerate(self.example) for axis in range(tensor.ndim)]
        return find_free_axes(example, [position for position in every if position not in batch], self.takes)

    def count_samples(self, tensors: Sequence[Tensor]) -> int:
        if self.batch_axis is None or self.is_detector:
            return 1
        index, axis = self.batch_axis.positions[0]
        return tensors[index].shape[axis]

    def axes(self, free: Free) -> list[FreeAxis]:
        batch = [self.batch_axis] if BATCH in free and self.batch_axis else []
        return batch + (self.size_axes if SIZE in free else [])

    def free_axes(self, free: Free) -> list[dict[int, str]]:
        """For each input, the name of each axis whose size is left open."""
        names: list[dict[int, str]] = [{} for _ in self.example]
        for each in self.axes(free):
            for index, axis in each.positions:
                names[index][axis] = each.name
        return names

    def shapes(self, free: Free) -> dict[str, Shape]:
        inputs = zip(self.input_names, self.example, self.free_axes(free), strict=True)
        return {name: [axes.get(at, size) for at, size in enumerate(tensor.shape)] for name, tensor, axes in inputs}

    @property
    def takes_one_image(self) -> bool:
        return self.is_detector and len(self.output) == len(self.example) == 1

    def split_into_calls(self, shapes: Mapping[str, Shape], tensors: Sequence[Tensor]) -> list[list[Tensor]] | None:
        """A batch of any size as the inputs of calls of a file that takes `shapes`; None if it cannot take them."""
        wanted = list(shapes.values())
        calls = [list(tensors)]
        if self.takes_one_image:
            images = [image for tensor in tensors for image in (tensor if tensor.ndim == 4 else [tensor])]
            calls = [[image if len(wanted[0]) == 3 else image[None]] for image in images]
        elif wanted[0][:1] == [1] and tensors and tensors[0].ndim:
            rows = len(tensors[0])
            calls = [[t[row, None] if t.shape[:1] == (rows,) else t for t in tensors] for row in range(rows)]
        if not calls or not all(len(call) == len(wanted) and all(map(_fits, call, wanted)) for call in calls):
            return None
        return [list(map(_like, call, self.example)) for call in calls]


class FlatModel(nn.Module):
    """A prepared model as a function from tensors to a tuple of tensors."""

    def __init__(self, prepared: PreparedModel) -> None:
        super().__init__()
        self.model, self.arguments = scratch_copy(prepared.model), prepared.arguments
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.arguments(tensors)
        return tuple(tensors_in(self.model(*args, **kwargs)))


def is_detections(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(k), Tensor) for k in ("boxes", "scores", "labels"))


def _fits(tensor: Tensor, shape: Shape) -> bool:
    sizes = zip(tensor.shape, shape, strict=False)
    return tensor.ndim == len(shape) and all(isinstance(wanted, str) or wanted == size for size, wanted in sizes)


def _like(tensor: Tensor, example: Tensor) -> Tensor:
    return tensor.detach().to("cpu", example.dtype, memory_format=torch.contiguous_format)


def _name(address: Sequence[str | int], default: str) -> str:
    return "_".join(part for part in address if isinstance(part, str)) or default


def _unique(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        candidates = (f"{name}_{number}" if number else name for number in range(len(names) + 1))
        taken.append(next(candidate for candidate in candidates if candidate not in taken))
    return taken
