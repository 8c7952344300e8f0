"""The copy of a model that is exported, with its example input."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.checkpoint import plan_entry
from prunekit.checkpoint.plan import Plan
from prunekit.errors import ExportError
from prunekit.exporting.result import Shape
from prunekit.graph.samples import per_sample
from prunekit.program import Program, Step, does_not_run
from prunekit.utils.forwards import has_forward
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.nested import addressed, map_nested, tensors_in
from prunekit.utils.torch_compat import is_compile_wrapper, own_children, uncompiled

BATCH, SIZE = "batch", "size"
Free = Collection[str]  # which of the two a file leaves open: the batch size, and the images' height and width


def has_torchscript(model: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def metadata(model: nn.Module, example_input: Any, classes: Sequence[str] | None) -> str:
    """The format version and the plan, as every export stores them under `ENTRY`."""
    with isolated():
        shapes = per_sample(Program.of(example_input), scratch_copy(model).eval())[0].input_shapes()
    return json.dumps(plan_entry(Plan.of(model, shapes)) | ({"classes": list(classes)} if classes else {}))


def deployable(model: nn.Module) -> nn.Module:
    """A copy in eval mode and float32 on the CPU, without `torch.compile`'s wrappers."""
    holder = nn.ModuleList([scratch_copy(model)])
    for parent in list(holder.modules()):
        for name, child in own_children(parent).items():
            if child is not None and is_compile_wrapper(child):
                own_children(parent)[name] = uncompiled(child)
    with torch.inference_mode(False):
        return holder.cpu().float().eval()[0]


class PreparedModel:
    """A model with its example. Inputs travel as a flat list of tensors; all other arguments are constants."""

    def __init__(self, model: nn.Module, example_input: Any) -> None:
        if not has_forward(model):
            raise ExportError(
                f"{type(model).__name__} has no forward method, so there is nothing to export. "
                "Give it one, or export the network inside it."
            )
        self.model, self._call = deployable(model), Step.calling("", example_input)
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
            args, kwargs = self.arguments([tensor.clone() for tensor in tensors])
            return self.model(*args, **kwargs)

    def free_axes(self, free: Free) -> list[dict[int, str]]:
        """For each input, the name of each axis whose size is left open."""
        first = self.example[0]
        floats = [tensor for tensor in self.example if tensor.is_floating_point()]
        images = [tensor for tensor in floats if tensor.ndim > 3] or [tensor for tensor in floats if tensor.ndim == 3]
        sizes = {image.shape[-2:] for image in images}  # a mask shares its image's

        def axes(tensor: Tensor, name: str) -> dict[int, str]:
            found = {}
            if BATCH in free and first.ndim > 1 and tensor.shape[:1] == first.shape[:1]:
                found[0] = "batch"
            if SIZE in free and tensor.ndim >= 3 and tensor.shape[-2:] in sizes:
                found |= {tensor.ndim - 2: f"{name}_height", tensor.ndim - 1: f"{name}_width"}
            return found

        return list(map(axes, self.example, self.input_names))

    def shapes(self, free: Free) -> dict[str, Shape]:
        inputs = zip(self.input_names, self.example, self.free_axes(free), strict=True)
        return {name: [axes.get(at, size) for at, size in enumerate(tensor.shape)] for name, tensor, axes in inputs}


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


def _name(address: Sequence[str | int], default: str) -> str:
    return "_".join(part for part in address if isinstance(part, str)) or default


def _unique(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        candidates = (f"{name}_{number}" if number else name for number in range(len(names) + 1))
        taken.append(next(candidate for candidate in candidates if candidate not in taken))
    return taken
