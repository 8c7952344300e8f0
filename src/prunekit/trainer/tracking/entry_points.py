"""Tracing the ways into a LightningModule that `fit` does not take, so that they work afterwards too."""

from collections.abc import Iterator, Sequence
from typing import Any

import pytorch_lightning as pl
from torch import nn

from prunekit.analysis.rehearsal import Route
from prunekit.errors import warn
from prunekit.graph import Tracer
from prunekit.graph.recorder import Recorder
from prunekit.graph.tracer import Watch
from prunekit.program import Program, Step
from prunekit.trainer.compat import is_users_method
from prunekit.trainer.dry_run import step_indices
from prunekit.utils.effects import Inert, Sandbox
from prunekit.utils.failures import raise_machine_failure, suppress_model_errors
from prunekit.utils.forwards import has_forward
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import set_mode
from prunekit.utils.nested import items_of
from prunekit.utils.ops import OpMode
from prunekit.utils.user_code import raised_at

STEP_METHODS = ("validation_step", "test_step", "predict_step")
_LATER_LOADERS = (1, 2)  # the values of `dataloader_idx` that are tried after 0


def trace_entry_points(
    copy: pl.LightningModule, tracer: Tracer, methods: list[str], batch: Any, inputs: list[Step]
) -> list[Route]:
    """Run `forward` and these step methods on a working copy, and keep the width of whatever they return.

    Args:
        batch: One from training or validation, since the other loaders may not exist yet.
        inputs: Calls whose arguments `forward` may take.
    """
    routes = []
    methods = [name for name in methods if is_users_method(copy, name)]
    for method in ["forward", *methods] if has_forward(copy) else methods:
        errors = []
        for args, kwargs in _guesses(copy, method, batch, inputs):
            try:
                routes += _trace(copy, tracer, method, args, kwargs)
            except Exception as error:
                raise_machine_failure(error)
                errors.append(f"{type(error).__name__}: {error}{raised_at(error)}")
                continue
            if method != "forward" and len(args) == 3:
                for loader in _LATER_LOADERS:
                    with suppress_model_errors():  # there may be no such loader
                        routes += _trace(copy, tracer, method, (*args[:2], loader), kwargs)
            break
        else:
            warn(
                f"`{method}` could not be traced, as it fails on a training batch ({errors[0]}). Layers and tensors "
                "that it alone uses will not shrink, and what it returns may lose channels. Pass the layers that feed "
                "them as exclude" + (", or give an example_input." if method == "forward" else ".")
            )
    return routes


def _guesses(copy: nn.Module, method: str, batch: Any, inputs: list[Step]) -> Iterator[tuple[Any, dict[str, Any]]]:
    parts = list(items_of(batch).values())
    if method == "forward":
        for step in inputs:
            yield step.args, step.kwargs
            yield step.args[:1], {}
        yield from [((part,), {}) for part in (*parts[:1], batch)]
        if isinstance(batch, dict | list | tuple):
            yield ((), dict(batch)) if isinstance(batch, dict) else (tuple(batch), {})
        return
    # A loader for prediction often gives the inputs alone.
    for given in (batch, parts[0], parts[:1]) if parts else (batch,):
        yield (given, *step_indices(getattr(copy, method))), {}


def _trace(copy: nn.Module, tracer: Tracer, method: str, args: Any, kwargs: dict[str, Any]) -> list[Route]:
    recorder = Recorder()
    set_mode(copy, training=False)

    def traced(*args: Any, **kwargs: Any) -> None:
        with Sandbox([copy]).entered(), tracer.watch(copy, recorder=recorder) as watch, _NoArrays(watch) as guard:
            try:
                watch.freeze_outputs(getattr(copy, method)(*args, **kwargs))
            except Exception as error:
                raise_machine_failure(error)
                if not guard.has_withheld:
                    raise

    with isolated():
        Program((Step(traced, tuple(args), kwargs),)).run(copy)
    program = recorder.program()
    # The program ends at its last layer, whose result is not what the method returns.
    return [Route(program, False, ignore_outputs=("*",))] if program else []


class _NoArrays(OpMode):
    """Gives a step method nothing in place of a NumPy array, which native code could write to any file.

    The tensor keeps its width all the same, and the method goes on for as long as it can.
    """

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch, self.has_withheld = watch, False

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if name not in ("numpy", "array") or self.watch.path or not self.watch.calls:  # a network needs its arrays
            return result
        self.has_withheld = True
        return Inert()
