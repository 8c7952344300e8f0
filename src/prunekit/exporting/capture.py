"""Turning a model into a graph: each exporter is tried until one agrees with the model."""

import io
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.errors import ExportError
from prunekit.exporting import substitutes
from prunekit.exporting.agreement import Disagreement, Runner, compare, first_line, verify
from prunekit.exporting.free_axes import Sizes, at_sizes
from prunekit.exporting.guards import Boundaries
from prunekit.exporting.prepared import SIZE, Free, PreparedModel
from prunekit.exporting.result import Exported
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.isolation import isolated
from prunekit.utils.ops import OpMode
from prunekit.utils.user_code import raised_at

_MOST_SECONDS_FOR_AN_OP = 5


@dataclass
class Draft:
    """A file that has been written and loaded again, and has yet to be checked.

    Attributes:
        run_unguarded: Runs its graph past the file's own checks of sizes, if it has any.
    """

    run: Runner
    boundaries: Boundaries = field(default_factory=Boundaries)
    run_unguarded: Runner | None = None


Attempt = tuple[Callable[[Free], Draft], Free]  # a way to write the file, and what it is to leave free


def first_that_agrees(prepared: PreparedModel, attempts: Iterable[Attempt], kind: str, dynamic_size: bool) -> Exported:
    """Make the attempts in turn; with `dynamic_size`, only those that leave the sizes free."""
    if dynamic_size:
        kind += f" with a free {_free_sizes_in_words(prepared)}"
        attempts = [(write, free) for write, free in attempts if SIZE in free]
    failures: list[Exception] = []
    too_slow = None
    for write, free in attempts:
        if write is too_slow or not all(prepared.axes({each}) for each in free):
            continue
        try:
            with silenced():
                draft = write(free)
            exported = verify(prepared, draft.run, free)
            _check_boundaries(prepared, draft, free)
            for failure in failures:  # another exporter may have met a branch that this one does not record
                if isinstance(failure, Disagreement) and failure.sizes.keys() <= set(prepared.axes(free)):
                    compare(prepared, draft.run, failure.sizes)
            exported.limits = {axis.name: size for axis, size in draft.boundaries.limits.items()}
            return exported
        except OSError:
            raise
        except Exception as error:
            raise_machine_failure(error)
            failures.append(error)
            if isinstance(error, TooSlow):
                too_slow = write
            if _depends_on_values(error) and set(free) == ({SIZE} if dynamic_size else set()):
                break  # a tracer would go on to write down the example's branch alone
    wrong = [failure for failure in failures if isinstance(failure, Disagreement) and not failure.is_refusal]
    cause = failures[-1] if _depends_on_values(failures[-1]) else (wrong or failures)[-1]
    # Where the example leaves a feature map of 1x1, torch.export takes that for a constant.
    advice = "Try a larger example, or a fixed size. " if dynamic_size else ""
    raise ExportError(
        f"{type(prepared.model).__name__} cannot be exported as {kind}. {_explain(cause)} "
        f"Nothing was written. {advice}A .safetensors export works for any model."
    ) from None  # the causes' own messages hold whole graphs


def _free_sizes_in_words(prepared: PreparedModel) -> str:
    if not prepared.size_axes:
        shapes = ", ".join("x".join(map(str, tensor.shape[1:])) for tensor in prepared.example)
        raise ExportError(
            f"{type(prepared.model).__name__} itself runs at hardly any size but {shapes}, so its file cannot either. "
            "Leave dynamic_size out."
        )
    return " and ".join(dict.fromkeys(axis.name.rpartition("_")[2] for axis in prepared.size_axes))


def _check_boundaries(prepared: PreparedModel, draft: Draft, free: Free) -> None:
    traced = traced_sizes(prepared, free)
    for sizes, guard in draft.boundaries.probes:
        try:
            compare(prepared, draft.run_unguarded or draft.run, sizes)
        except Disagreement as error:
            # Runtimes differ in how small an input they take, and a refusal is no wrong result.
            if not error.is_refusal or any(size > traced[axis] for axis, size in sizes.items()):
                error.args = (f"{error} Its graph holds only where {guard}.",)
                raise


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
    return f"{type(error).__name__}: {first_line(error)}{where}."


@contextmanager
def silenced() -> Iterator[None]:
    """Keep the exporters quiet: they print whole graphs when one attempt fails, though the next may work."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # With gradients on, attention avoids its fused kernel, which no exporter knows. torch.cond has to compile.
        with isolated(), torch.enable_grad(), torch.compiler.set_stance("default"):  # noqa: SIM117
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), _native_stdout_discarded():
                yield
    finally:
        logging.disable(before)


@contextmanager
def _native_stdout_discarded() -> Iterator[None]:
    """The tracer prints from C++, past `sys.stdout`."""
    with ExitStack() as stack:
        with suppress(OSError):  # a process may have no terminal
            stack.callback(os.close, original := os.dup(1))
            stack.callback(os.dup2, original, 1)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 1)
        yield


def traced_sizes(prepared: PreparedModel, free: Free) -> Sizes:
    """Not the example's sizes: torch.export takes 1 for a constant, and code has short cuts for its usual size."""
    return {axis: axis.others[0] for axis in prepared.axes(free)}


class TooSlow(Exception):
    pass


class _TimeLimit(OpMode):
    """Stops torch.export where its formulas for sizes grow with each layer, as they do with "same" padding."""

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        start = time.thread_time()
        result = function(*args, **kwargs)
        if time.thread_time() - start > _MOST_SECONDS_FOR_AN_OP:
            raise TooSlow(f"torch.export cannot work out the size of {name}'s result in reasonable time")
        return result


def exported_program(
    prepared: PreparedModel,
    module: nn.Module,
    arguments: Callable[[Sequence[Tensor]], tuple[tuple[Any, ...], dict[str, Any]]],
    free: Free,
) -> torch.export.ExportedProgram:
    # Zeros, since the program keeps its example, and torch.export reads no values.
    tensors = [torch.zeros_like(tensor) for tensor in at_sizes(prepared.example, traced_sizes(prepared, free))]
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(tensors, prepared.free_axes(free), strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with substitutes.for_export(), _TimeLimit() if SIZE in free else nullcontext():
        return torch.export.export(module, *arguments(tensors), dynamic_shapes=shapes, strict=False)
