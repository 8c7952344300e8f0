"""Turning a model into a graph: each exporter is tried until one agrees with the model."""

import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.errors import ExportError
from prunekit.exporting import detectors
from prunekit.exporting.agreement import Runner, verify
from prunekit.exporting.prepared import BATCH, SIZE, Free, PreparedModel
from prunekit.exporting.probes import at_other_sizes, in_batch_of
from prunekit.exporting.result import Exported
from prunekit.utils.isolation import isolated
from prunekit.utils.user_code import raised_at

Attempt = tuple[Callable[[Free], Runner], Free]  # writes the file and loads it again; what it leaves free


def first_that_agrees(prepared: PreparedModel, attempts: Iterable[Attempt], kind: str, dynamic_size: bool) -> Exported:
    """With `dynamic_size`, only the attempts that leave the image size open are made."""
    if dynamic_size:
        at_other_sizes(prepared)  # raises if the model itself cannot
        attempts = [(write, free) for write, free in attempts if SIZE in free]
        kind += " with a free height and width"
    failures: list[Exception] = []
    for write, free in attempts:
        if not all(any(prepared.free_axes({each})) for each in free):
            continue
        try:
            with silenced():
                runner = write(free)
            return verify(prepared, runner, free)
        except OSError:
            raise
        except Exception as error:
            failures.append(error)
            if _depends_on_values(error) and set(free) == ({SIZE} if dynamic_size else set()):
                break  # a tracer would go on to write down the example's branch alone
    # Where the example leaves a feature map of 1x1, torch.export takes that for a constant.
    advice = "Try a larger example, or a fixed size. " * dynamic_size
    raise ExportError(
        f"{type(prepared.model).__name__} cannot be exported as {kind}. {_explain(failures[-1])} "
        f"Nothing was written. {advice}A .safetensors export works for any model."
    ) from failures[-1]


def _depends_on_values(error: Exception) -> bool:
    return "DataDependent" in type(error).__name__ or "data-dependent" in str(error).lower()


def _explain(error: Exception) -> str:
    if isinstance(error, ExportError):
        return f"{error} Does it draw random numbers in eval mode, or branch on its input's values or size?"
    where = raised_at(error)
    if _depends_on_values(error):
        return f"It branches on a tensor's values{where}: write that with torch.where or torch.cond."
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    reason = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return f"{type(error).__name__}: {reason}{where}."


@contextmanager
def silenced() -> Iterator[None]:
    """The exporters print whole graphs when one attempt fails, though the next may work."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # With gradients on, attention avoids its fused kernel, which no exporter knows. torch.cond has to compile.
        with isolated(), torch.enable_grad(), torch.compiler.set_stance("default"):  # noqa: SIM117
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                yield
    finally:
        logging.disable(before)


def exported_program(
    prepared: PreparedModel,
    module: nn.Module,
    arguments: Callable[[Sequence[Tensor]], tuple[tuple[Any, ...], dict[str, Any]]],
    free: Free,
) -> torch.export.ExportedProgram:
    # torch.export takes a size of 1 for a constant.
    tensors = in_batch_of(prepared, 2) if BATCH in free else [tensor.clone() for tensor in prepared.example]
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(tensors, prepared.free_axes(free), strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with detectors.for_export():
        program = torch.export.export(module, *arguments(tensors), dynamic_shapes=shapes, strict=False)
    for tensor in tensors:
        tensor.zero_()  # the program keeps its example, which is the user's data
    return program
