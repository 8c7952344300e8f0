"""Running an exported file in a model's place, so that the model's own evaluation can score the file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from prunekit.errors import ExportError
from prunekit.exporting import onnx_file, pt2_file
from prunekit.exporting.agreement import shaped_like
from prunekit.exporting.prepared import PreparedModel
from prunekit.exporting.result import Exported
from prunekit.utils.files import PathLike, local_copy
from prunekit.utils.hooks import wrap_method
from prunekit.utils.nested import tensors_in

LOADERS = {".onnx": onnx_file.load, ".pt2": pt2_file.load}


@contextmanager
def forward_through_file(model: nn.Module, example_input: Any, path: PathLike, exported: Exported) -> Iterator[None]:
    """Inside the block, calling `model` runs the file. `example_input` is the one that it was exported with."""
    prepared = PreparedModel(model, example_input)
    with local_copy(path) as file:
        run = LOADERS[file.suffix](file, prepared)
    was_called = False

    def forward(_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal was_called
        was_called = True
        tensors = tensors_in((*args, *kwargs.values())[0] if prepared.takes_one_image else (args, kwargs))
        if not (calls := prepared.split_into_calls(exported.inputs, tensors)):
            raise ExportError(
                f"{path} is written, but it takes inputs of shape {list(exported.inputs.values())} and the data has "
                f"{[list(tensor.shape) for tensor in tensors]}, so it cannot be scored. Resize the data to that shape, "
                "or export to .onnx with --dynamic_size."
            )
        results = [[result.to(tensors[0].device) for result in run(call)] for call in calls]
        if prepared.takes_one_image:
            return [shaped_like(prepared.output[0], image) for image in results]
        joined = results[0] if len(results) == 1 else [torch.cat(parts) for parts in zip(*results, strict=True)]
        return shaped_like(prepared.output, joined)

    undo = wrap_method(model, "forward", forward)
    try:
        yield
    finally:
        undo()
    if not was_called:
        raise ExportError(
            f"{path} is written, but the evaluation never calls {type(model).__name__}.forward, so it cannot score "
            "the file. Export the part that the steps call."
        )
