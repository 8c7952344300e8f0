"""Running an exported file in a model's place, so that the model's own evaluation can score the file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.errors import ExportError
from prunekit.exporting import onnx_file, pt2_file
from prunekit.exporting.agreement import shaped_like
from prunekit.exporting.subject import Exported, Subject
from prunekit.utils.hooks import wrap_method
from prunekit.utils.nested import tensors_in

LOADERS = {".onnx": onnx_file.load, ".pt2": pt2_file.load}


@contextmanager
def file_in_place_of(model: nn.Module, example_input: Any, path: Path, exported: Exported) -> Iterator[None]:
    """Inside the block, calling `model` runs the file. `example_input` is the one that it was exported with."""
    subject = Subject(model, example_input)
    run, shapes, calls = LOADERS[path.suffix](path, subject), list(exported.inputs.values()), 0

    def run_checked(tensors: list[Tensor]) -> list[Tensor]:
        given = [list(tensor.shape) for tensor in tensors]
        if len(given) != len(shapes) or not all(map(_fits, given, shapes)):
            raise ExportError(
                f"{path} is written, but it takes inputs of shape {shapes} and the data has {given}, so it cannot be "
                "scored. Resize the data to that shape, or export to .onnx, whose detectors take any image size."
            )
        results = run([t.to("cpu", like.dtype).contiguous() for t, like in zip(tensors, subject.example, strict=True)])
        return [result.to(tensors[0].device) for result in results]

    def forward(_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        tensors = tensors_in((args, kwargs))
        if subject.is_detector and len(subject.output) == 1:
            images = [[image if len(shapes[0]) == 3 else image[None]] for image in (*args, *kwargs.values())[0]]
            return [shaped_like(subject.output[0], run_checked(image)) for image in images]
        if shapes[0][:1] == [1]:
            rows = [run_checked([tensor[row, None] for tensor in tensors]) for row in range(len(tensors[0]))]
            return shaped_like(subject.output, [torch.cat(parts) for parts in zip(*rows, strict=True)])
        return shaped_like(subject.output, run_checked(tensors))

    undo = wrap_method(model, "forward", forward)
    try:
        yield
    finally:
        undo()
    if not calls:
        raise ExportError(
            f"{path} is written, but the evaluation never calls {type(model).__name__}.forward, so it cannot score "
            "the file. Export the part that the steps call."
        )


def _fits(given: list[int], shape: list[int | str]) -> bool:
    return len(given) == len(shape) and all(isinstance(s, str) or s == g for g, s in zip(given, shape, strict=True))
