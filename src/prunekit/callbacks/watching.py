"""Learning how a LightningModule runs its network by watching its real steps. No extra step is ever made."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.data import extract_batch_size

from prunekit.callbacks.base import LOSS_ORDER, WATCH_ORDER
from prunekit.errors import BudgetError
from prunekit.graph import Tracer
from prunekit.graph.recorder import Recorder
from prunekit.graph.tracer import OUTPUT, Watch
from prunekit.hooks import wrap_method
from prunekit.program import Program, Step
from prunekit.pruning.analysis import Analysis, analyse
from prunekit.pruning.options import excluded_paths
from prunekit.rehearsal import Path
from prunekit.scratch import eager


class StepWatcher:
    """Attributes:
    paths: The watched steps that showed something new, ready to be repeated on a copy.
    has_news: Whether there are such steps that `analyse` has not had.
    """

    def __init__(self, module: pl.LightningModule, example_input: Any = None, exclude: Iterable[str] = ()) -> None:
        self.module, self.example_input = module, example_input
        self.tracer = Tracer(excluded_paths(module, exclude))
        self.paths: list[Path] = []
        self.has_news = False
        self._finish: Callable[[Any], None] | None = None

    @contextlib.contextmanager
    def watching(self, method: str, batch: Any) -> Iterator[None]:
        """Follow the calls of `training_step` or `validation_step` that the Trainer makes inside the block."""
        try:
            samples = extract_batch_size(batch[0] if isinstance(batch, list | tuple) else batch)
        except Exception:
            samples = 1

        def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            recorder, known = Recorder(), len(self.tracer.layers)
            with self.tracer.watch(self.module, samples=samples, recorder=recorder) as watch:
                self._finish = lambda result: self._keep(watch, recorder, result, method == "training_step", known)
                output = step(*args, **kwargs)
                self.stop(output)
            return output

        def at_loss(backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
            self.stop(loss)
            return backward(loss, *args, **kwargs)

        with eager(), contextlib.ExitStack() as stack:
            stack.callback(wrap_method(self.module, method, around, order=WATCH_ORDER))
            stack.callback(wrap_method(self.module, "manual_backward", at_loss, order=LOSS_ORDER + 1))
            stack.callback(setattr, self, "_finish", None)
            yield

    def stop(self, result: Any) -> None:
        """End the present watch at the loss: a manual step goes on to run its optimizer."""
        finish, self._finish = self._finish, None
        if finish:
            finish(result)

    def _keep(self, watch: Watch, recorder: Recorder, result: Any, training: bool, known_layers: int) -> None:
        watch.freeze(result, OUTPUT)
        watch.paused = True
        program = recorder.program()
        is_first = not any(path.training == training for path in self.paths)
        if program and (is_first or len(self.tracer.layers) > known_layers):
            self.paths.append(Path(program, training))
            self.has_news = True
            if training:
                self.tracer.keep_boundaries(watch)

    def cost_programs(self) -> list[Program]:
        """What inference runs, best guess first: the module's own `forward`, or else what its step calls."""
        ordered = sorted(self.paths, key=lambda path: not path.training)
        steps = ordered[0].program.steps if ordered else ()
        has_forward = not type(self.module).forward.__module__.startswith(("lightning.", "pytorch_lightning."))
        if self.example_input is not None:
            programs = [Program.of(self.example_input)] * has_forward
            if steps and isinstance(steps[0].target, str):
                programs.append(Program((Step.calling(steps[0].target, self.example_input), *steps[1:])))
            return programs
        if not steps:
            return []
        calls_a_part = steps[0].target != "" and isinstance(steps[0].target, str) and bool(steps[0].args)
        return [Program((Step("", steps[0].args[:1]),))] * (has_forward and calls_a_part) + [Program(steps)]

    def analyse(self) -> Analysis:
        self.has_news = False
        programs = self.cost_programs()
        if not programs:
            raise BudgetError(
                "Nothing is prunable: training_step ran no convolution or linear layer of this module, so the smallest "
                "model has 100% of the cost. Check that the network is an attribute of the LightningModule."
            )
        return analyse(self.module, self.tracer, programs, self.paths)
