"""Checking every training and validation step for a wiring that the groups do not foresee."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl

from prunekit.analysis.wiring import Conflict, OpLog, StepLog, find_conflicts
from prunekit.errors import WiringError
from prunekit.graph import Graph
from prunekit.pruning.pruner import Pruner
from prunekit.trainer.dry_run import dry_run
from prunekit.trainer.run import WIRING_BACKWARD_ORDER, WIRING_ORDER
from prunekit.utils.failures import is_out_of_memory, raise_machine_failure
from prunekit.utils.hooks import wrap_method
from prunekit.utils.isolation import buffer_snapshot
from prunekit.utils.names import listing
from prunekit.utils.torch_compat import compiled_graphs, is_compiled

_MOST_WAITING = 32  # steps logged before there is an analysis to check them against


class WiringCheck:
    """Raises for a step that the cuts are wrong for, ahead of its backward. Other new wirings are left in `pending`.

    Attributes:
        known: The signatures of the ops that have been traced or checked.
        pending: Logged steps that the groups must be changed for, before the next cut.
    """

    def __init__(self, module: pl.LightningModule, pruner: Pruner, known: list[int] | None) -> None:
        self.module, self.pruner = module, pruner
        self.known = set(known or ())
        self.pending: list[StepLog] = []
        # A checkpoint of format 1 has no signatures, and the first steps after it stand for those that were traced.
        self._unchecked_methods = {"training_step", "validation_step"} if known is None and pruner.history else set()
        self._seen = set(self.known)
        self._is_compiled = is_compiled(module)
        self._log: OpLog | None = None
        self._restore_buffers: Callable[[], None] | None = None

    def forget_tensors(self) -> None:
        """Call it when parameters or the analysis have been replaced."""
        self._log = None

    def learn(self, signatures: set[int]) -> None:
        self.known |= signatures
        self._seen |= signatures

    @contextmanager
    def checking(self, method: str, *, is_eager: bool, on_traced: Callable[[], None] | None) -> Iterator[None]:
        """Check the calls of this step method inside the block.

        Args:
            is_eager: Whether compiled code runs as plain Python in this step.
            on_traced: Given if a tracer follows this step too, and called if the step conflicts with the groups.
        """
        if self.pruner.done and not self.pruner.history:
            yield
            return
        around = self._after_compiling if self._is_compiled and not is_eager else self._logged
        with ExitStack() as stack:
            wrapper = functools.partial(around, method, on_traced)
            stack.callback(wrap_method(self.module, method, wrapper, order=WIRING_ORDER))
            yield

    def _logged(self, method: str, on_traced: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        log = self._log = self._log or self._new_log(self.module)

        def check(result: Any) -> None:
            nonlocal on_traced
            if method == "training_step":
                log.mark_results(result.get("loss") if isinstance(result, dict) else result)
            with log.pause():
                self._check(log.step, method, on_traced)
            on_traced = None  # a tracer stops at the first backward

        def at_loss(backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
            check(loss)
            with log.pause():
                return backward(loss, *args, **kwargs)

        undo = wrap_method(self.module, "manual_backward", at_loss, order=WIRING_BACKWARD_ORDER)
        try:
            with log.logging(with_modules=not self.pruner.history):
                try:
                    output = step(*args, **kwargs)
                except (RuntimeError, IndexError, ValueError) as error:
                    with log.pause():
                        self._explain(log.step, method, error)
                    raise
            check(output)
            return output
        finally:
            undo()
            self._restore_buffers = None

    def _after_compiling(self, method: str, _: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Compiled code cannot be logged. A new wiring makes it compile again, and that step is repeated on a copy."""
        graphs = compiled_graphs()

        def check() -> None:
            nonlocal graphs
            if graphs != (graphs := compiled_graphs()):
                self._check_copy(method, args, kwargs)

        def at_loss(backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            check()
            return backward(*args, **kwargs)

        undo = wrap_method(self.module, "manual_backward", at_loss, order=WIRING_BACKWARD_ORDER)
        try:
            output = step(*args, **kwargs)
        except RuntimeError:
            self._check_copy(method, args, kwargs)
            raise
        finally:
            undo()
        check()
        return output

    def _check_copy(self, method: str, args: Any, kwargs: Any) -> None:
        logs: list[OpLog] = []

        def logging(copy: pl.LightningModule) -> Any:
            logs.append(OpLog(copy, self._graph(), self._seen, lambda: None))
            return logs[0].logging(with_modules=True)

        try:
            result = dry_run(self.module, method, args, kwargs, logging)
        except Exception as error:
            raise_machine_failure(error)
            if logs:
                self._explain(logs[0].step, method, error)
        else:
            logs[0].mark_results(result if method == "training_step" else None)
            self._check(logs[0].step, method, None)

    def _graph(self) -> Graph | None:
        return self.pruner.analysis.graph if self.pruner.analysis else None

    def _new_log(self, module: pl.LightningModule) -> OpLog:
        def keep_buffers() -> None:
            if self.pruner.history:
                self._restore_buffers = buffer_snapshot(module)

        return OpLog(module, self._graph(), self._seen, keep_buffers)

    def _check(self, step: StepLog, method: str, on_traced: Callable[[], None] | None) -> None:
        if not step.new:
            return
        logged = StepLog(list(step.entries), step.new, set(step.results))
        step.new = []  # a manual step goes on after its backward
        if method in self._unchecked_methods:
            self._unchecked_methods.remove(method)
            self.learn(logged.signatures())
        elif on_traced:
            if self.pruner.analysis and self.conflicts(logged):
                on_traced()
            self.learn(logged.signatures())
        elif self.pruner.analysis is None:
            self.pending = [*self.pending, logged][:_MOST_WAITING]
        elif conflicts := self.conflicts(logged):
            self._raise_if_wrong(conflicts, method)
            self.pending.append(logged)
            self._seen |= logged.signatures()
        else:
            self.learn(logged.signatures())

    def conflicts(self, step: StepLog) -> list[Conflict]:
        new = [position for position in step.new if step.entries[position].signature not in self.known]
        return find_conflicts(replace(step, new=new), self.pruner.analysis, self.module) if new else []

    def _explain(self, step: StepLog, method: str, error: Exception) -> None:
        """Raise a WiringError in place of the error of an op that got pruned channels."""
        if step.failure and self.pruner.history and not is_out_of_memory(error):
            self._raise_if_wrong(self.conflicts(step.ending_in_failure()), method, error)

    def _raise_if_wrong(self, conflicts: list[Conflict], method: str, cause: Exception | None = None) -> None:
        wrong = next((conflict for conflict in conflicts if conflict.is_wrong), None)
        if wrong is None:
            return
        if self._restore_buffers:
            self._restore_buffers()
        names = [self.pruner.analysis.groups[index].name for index in wrong.groups]
        quoted = listing(list(map(repr, names)))
        what = f"fail there ({type(cause).__name__}: {cause})" if cause else f"would be wrong: one {wrong.what}"
        raise WiringError(
            f"At step {self.module.global_step}, {method} connects the layers in a way that it had not before the "
            f"first cut ({wrong.line or 'inside torch'}). The pruned channels of {quoted} {what}. "
            "No weight has been trained on this path. Prune again from the dense model, with start_step past the first "
            f"step that takes this path, or with exclude={[name.partition('#')[0] for name in names]}."
        ) from cause
