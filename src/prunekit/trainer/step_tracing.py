"""Learning how a LightningModule runs its network by watching its real steps. No extra step is ever made."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.data import extract_batch_size
from torch import Tensor

from prunekit.analysis import Analysis, analyse
from prunekit.analysis.rehearsal import Route
from prunekit.errors import BudgetError, ConfigError
from prunekit.graph import Tracer
from prunekit.graph.network import network_of
from prunekit.graph.program import Program, Step
from prunekit.graph.recorder import Recorder
from prunekit.graph.tracer import Watch
from prunekit.trainer.dry_step import inert_copy
from prunekit.trainer.wrapper_order import LOSS_ORDER, TRACE_ORDER
from prunekit.utils.forwards import has_forward
from prunekit.utils.hooks import wrap_method
from prunekit.utils.isolation import eager
from prunekit.utils.model_copies import working_copy
from prunekit.utils.options import excluded_paths

MOST_TRACED_STEPS = 20  # while some layer has not run


class StepTracer:
    """Attributes:
    paths: The watched steps that showed something new, ready to be repeated on a copy.
    has_news: Whether there are such steps that `analyse` has not had.
    """

    def __init__(
        self,
        module: pl.LightningModule,
        example_input: Any = None,
        exclude: Iterable[str] = (),
        ignore_outputs: Collection[str] = (),
    ) -> None:
        self.module, self.example_input = module, example_input
        self.tracer = Tracer(excluded_paths(module, exclude), ignore_outputs)
        self.paths: list[Route] = []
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
            stack.callback(wrap_method(self.module, method, around, order=TRACE_ORDER))
            stack.callback(wrap_method(self.module, "manual_backward", at_loss, order=LOSS_ORDER + 1))
            stack.callback(setattr, self, "_finish", None)
            yield

    def stop(self, result: Any) -> None:
        """End the present watch at the loss: a manual step goes on to run its optimizer."""
        finish, self._finish = self._finish, None
        if finish:
            finish(result)

    def _keep(self, watch: Watch, recorder: Recorder, result: Any, training: bool, known_layers: int) -> None:
        watch.freeze_outputs(result)
        watch.paused = True
        program = recorder.program()
        is_first = not any(path.training == training for path in self.paths)
        if program and (is_first or len(self.tracer.layers) > known_layers):
            self.paths.append(Route(program, training))
            self.has_news = True
            if training:
                self.tracer.keep_boundaries(watch)

    def cost_programs(self) -> list[Program]:
        """What inference runs, best guess first: the module's own `forward`, or else the network in its step."""
        steps = self._network()[0]
        first = steps[0] if steps and isinstance(steps[0].target, str) else None
        if self.example_input is not None:
            programs = [Program.of(self.example_input)] * has_forward(self.module)
            inputs = _like_the_batch(self.example_input, first) if first else []
            return programs + [Program((Step.calling(str(steps[0].target), given), *steps[1:])) for given in inputs]
        by_forward = (
            [Program((Step("", first.args[:1]),))] if has_forward(self.module) and first and first.target else []
        )
        return by_forward + [Program(steps)] * bool(steps)

    def _network(self) -> tuple[tuple[Step, ...], set[str]]:
        if not self.paths:
            return (), set()
        program, other_weights = network_of(max(self.paths, key=lambda path: path.training).program)
        return program.steps, other_weights

    def analyse(self) -> Analysis:
        self.has_news = False
        programs = self.cost_programs()
        if not programs and not self.paths:
            raise BudgetError(
                "Nothing is prunable: training_step ran no convolution or linear layer of this module, so the smallest "
                "model has 100% of the cost. Check that the network is an attribute of the LightningModule."
            )
        if not programs:
            raise ConfigError("No module call can take example_input. Leave it out, or give the module a `forward`.")
        # The module's own teacher or loss network stays whole.
        self.tracer.excluded |= {key.rpartition(".")[0] for key in self._network()[1]} - {""}
        analysis = analyse(working_copy(inert_copy(self.module)), self.tracer, programs, self.paths)
        gc.collect()  # reference cycles would keep the working copy's weights through many steps
        return analysis


def _like_the_batch(example_input: Any, call: Step) -> list[Any]:
    """The example, and then as many copies as the recorded batch had, a number that later steps may repeat."""
    batch = call.args[0] if call.args else None
    if not (isinstance(example_input, Tensor) and isinstance(batch, Tensor) and batch.ndim == example_input.ndim):
        return [example_input]
    return [example_input, example_input[:1].expand(len(batch), *example_input.shape[1:])]
