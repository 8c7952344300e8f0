"""Learning how a LightningModule runs its network, from its steps: the real ones, and those of dry runs."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch import Tensor, nn

from prunekit.analysis import Analysis, analyse
from prunekit.analysis.earlier_groups import tie_as_before
from prunekit.analysis.rehearsal import Route
from prunekit.errors import BudgetError, ConfigError
from prunekit.graph import Graph, Tracer
from prunekit.graph.network import network_of
from prunekit.graph.reasons import OP, OUTPUT, FreezeReason
from prunekit.graph.recorder import Recorder
from prunekit.graph.tracer import Watch
from prunekit.program import Program, Step
from prunekit.pruning.calibration import Calibration
from prunekit.trainer.copies.pairs import Pair, find_pairs
from prunekit.trainer.dry_run import inert_copy, take_on_attributes
from prunekit.trainer.run import TRACE_BACKWARD_ORDER, TRACE_ORDER
from prunekit.trainer.tracking.entry_points import STEP_METHODS, trace_entry_points
from prunekit.utils.batches import copy_batch, samples_in
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.forwards import has_forward
from prunekit.utils.hooks import wrap_method
from prunekit.utils.isolation import eager, isolated
from prunekit.utils.model_copies import analysis_copy
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import OpMode
from prunekit.utils.options import excluded_paths

MOST_TRACED_STEPS = 20  # while some layer has not run


class StepTracer:
    """Traces steps of a LightningModule, and analyses what they show.

    Attributes:
        paths: The traced steps that showed something new, ready to be repeated on a copy.
        needs_analysis: Whether there are such steps that `analyse` has not had.
        program: That of the last traced step; None if it ran no layer.
        has_reached_loss: Whether that step got as far as its result, or its first backward.
        stepped: A dry run's copy, which holds whatever attributes only a step sets.
        samples: The calibration samples, while they are open. Cost is counted on a typical batch of them.
        pairs: The modules that look like copies of each other.
        resumed_graph: The groups that a checkpoint holds, which stand until a step conflicts with them.
    """

    def __init__(
        self,
        module: pl.LightningModule,
        example_input: Any = None,
        exclude: Iterable[str] = (),
        ignore_outputs: Collection[str] = (),
        pairs: Sequence[Pair] | None = None,
    ) -> None:
        self.module, self.example_input = module, example_input
        self.tracer = Tracer(excluded_paths(module, exclude), ignore_outputs)
        self.paths: list[Route] = []
        self.pairs, self.needs_analysis = find_pairs(module, ()) if pairs is None else pairs, False
        self.resumed_graph: Graph | None = None
        self.program: Program | None = None
        self.has_reached_loss = False
        self.stepped: nn.Module | None = None
        self.samples: Calibration | None = None
        self._batch: Any = None
        self._keeps_step = False
        self._entry_routes: list[Route] | None = None
        self._finish: Callable[[Any], None] | None = None

    @contextlib.contextmanager
    def watching(self, method: str, batch: Any, copy: pl.LightningModule | None = None) -> Iterator[None]:
        """Follow the calls of `training_step` or `validation_step` in the block: the module's, or a dry `copy`'s."""
        module = self.module if copy is None else copy
        if self._batch is None and self._entry_routes is None:
            self._batch = copy_batch(batch)

        def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            recorder, known = Recorder(), len(self.tracer.layers)
            self.program, self.has_reached_loss = None, False
            with self.tracer.watch(module, samples=samples_in(batch), recorder=recorder) as watch:
                self._finish = lambda result: self._keep(watch, recorder, result, method == "training_step", known)
                try:
                    with _HiddenUpdates(watch, self.pairs):
                        output = step(*args, **kwargs)
                except Exception:
                    if copy is not None and not self.has_reached_loss:  # a dry step may fail behind its last layer
                        self.stop(None)
                        self.has_reached_loss = False
                    raise
                self.stop(output)
            return output

        def at_loss(backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
            self.stop(loss)
            return backward(loss, *args, **kwargs)

        with eager(), contextlib.ExitStack() as stack:
            stack.callback(wrap_method(module, method, around, order=TRACE_ORDER))
            stack.callback(wrap_method(module, "manual_backward", at_loss, order=TRACE_BACKWARD_ORDER))
            stack.callback(setattr, self, "_finish", None)
            yield

    def keep_step(self) -> None:
        """Keep the step that is being traced, though it may run no new layer."""
        self._keeps_step = True

    def stop(self, result: Any) -> None:
        """End the present watch at the loss: a manual step goes on to run its optimizer."""
        finish, self._finish = self._finish, None
        if finish:
            finish(result)

    def _keep(self, watch: Watch, recorder: Recorder, result: Any, training: bool, known_layers: int) -> None:
        watch.freeze_outputs(result)
        watch.paused = True
        program = self.program = recorder.program()
        self.has_reached_loss = True
        is_first = not any(path.training == training for path in self.paths)
        keeps, self._keeps_step = self._keeps_step, False
        if program and (keeps or is_first or len(self.tracer.layers) > known_layers):
            self.paths.append(Route(program, training))
            self.needs_analysis |= keeps or self.resumed_graph is None
            if training:
                self.tracer.keep_boundaries(watch)

    def cost_programs(self, step: Program | None = None) -> list[Program]:
        """What inference runs, best guess first: the module's own `forward`, or else the network in its step."""
        steps = self._network()[0] if step is None else network_of(step)[0].steps
        first = steps[0] if steps and isinstance(steps[0].target, str) else None
        if self.example_input is not None and step is None:
            programs = [Program.of(self.example_input)] if has_forward(self.module) else []
            inputs = _like_the_batch(self.example_input, first) if first else []
            return programs + [Program((Step.calling(str(steps[0].target), given), *steps[1:])) for given in inputs]
        by_forward = (
            [Program((Step("", first.args[:1]),))] if has_forward(self.module) and first and first.target else []
        )
        return [*by_forward, Program(steps)] if steps else []

    def _network(self) -> tuple[tuple[Step, ...], set[str]]:
        if not self.paths:
            return (), set()
        program, other_weights = network_of(max(self.paths, key=lambda path: path.training).program)
        return program.steps, other_weights

    def analyse(self) -> Analysis:
        self.needs_analysis = False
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
        copies = self.copy_prefixes()
        self.tracer.excluded |= {path for path, _ in self.module.named_modules() if f"{path}.".startswith(copies)}
        copy = analysis_copy(inert_copy(self.module))
        if self.stepped is not None:
            take_on_attributes(copy, self.stepped)
            self.stepped = None
        if self._entry_routes is None:
            self._entry_routes = self._trace_entry_points(copy)
        _freeze_what_copies_hand_on(self.tracer, self.pairs, copies)
        if self.resumed_graph:
            tie_as_before(self.tracer, self.resumed_graph)
        if self.samples and self.example_input is None:
            programs = self.cost_programs(self.samples.typical())

        def of_network(programs: list[Program], model: nn.Module = copy) -> list[Program]:
            return [program for program in programs if not _runs_only(copies, program, model)] or programs

        batches = (of_network(self.cost_programs(batch.program())) for batch in self.samples) if self.samples else None
        analysis = analyse(copy, self.tracer, of_network(programs), [*self.paths, *self._entry_routes], batches)
        for path in [path for path in analysis.graph.unseen if f"{path}.".startswith(copies)]:
            del analysis.graph.unseen[path]
        del copy, of_network, batches
        gc.collect()  # reference cycles would keep the working copy's weights through many steps
        return analysis

    def copy_prefixes(self) -> tuple[str, ...]:
        traced = max(self.paths, key=lambda path: path.training).program.steps if self.paths else ()
        return _copy_prefixes(self.pairs, {key for step in traced for key in step.weights} - self._network()[1])

    def _trace_entry_points(self, copy: pl.LightningModule) -> list[Route]:
        batch, self._batch = self._batch, None
        examples = [x for x in (self.example_input, self.module.example_input_array) if x is not None]
        inputs = [*(Step.calling("", example) for example in examples), *self._network()[0][:1]]
        # The sanity check may have shown the real validation_step, and later ones are checked as they come.
        has_validated = any(not path.training for path in self.paths)
        methods = [name for name in STEP_METHODS if not (has_validated and name == "validation_step")]
        return trace_entry_points(copy, self.tracer, methods, batch, inputs)


def _like_the_batch(example_input: Any, call: Step) -> list[Any]:
    """The example, and then as many copies as the recorded batch had, a number that later steps may repeat."""
    batch = call.args[0] if call.args else None
    if not (isinstance(example_input, Tensor) and isinstance(batch, Tensor) and batch.ndim == example_input.ndim):
        return [example_input]
    return [example_input, example_input[:1].expand(len(batch), *example_input.shape[1:])]


class _HiddenUpdates(OpMode):
    """Pauses the tracer for an op on the weights of both a network and its copy, which it would take for a tie."""

    def __init__(self, watch: Watch, pairs: Sequence[Pair]) -> None:
        super().__init__()
        self.watch = watch
        self._prefixes = [[f"{path}." for path in pair.paths if path is not None] for pair in pairs]

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.watch.paused or not self._prefixes or not self._is_update(tensors_in((args, kwargs))):
            return function(*args, **kwargs)
        self.watch.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self.watch.paused = False

    def _is_update(self, inputs: list[Tensor]) -> bool:
        keys = [self.watch.sources.key(tensor) for tensor in inputs]
        if len(keys) < 2 or not any(keys):
            return False
        known = [key for key in keys if key]
        is_static = all(key or not tensor.ndim for key, tensor in zip(keys, inputs, strict=True))
        return is_static and any(
            len(prefixes) == 2 and all(any(key.startswith(prefix) for key in known) for prefix in prefixes)
            for prefixes in self._prefixes
        )


def _copy_prefixes(pairs: Sequence[Pair], network: Collection[str]) -> tuple[str, ...]:
    """The prefixes of the modules outside the network that mirror a part of it. `network` has its weights' keys."""

    def is_used(path: str | None) -> bool:
        return path is not None and any(key.startswith(f"{path}.") for key in network)

    prefixes = []
    for pair in pairs:
        for side, path in enumerate(pair.paths):
            learns = any(parameter.requires_grad for parameter in pair.modules[side].parameters())
            if path and is_used(pair.paths[1 - side]) and (not is_used(path) or (pair.is_updated(side) and not learns)):
                prefixes.append(f"{path}.")
    return tuple(prefixes)


def _freeze_what_copies_hand_on(tracer: Tracer, pairs: Sequence[Pair], prefixes: Collection[str]) -> None:
    """A copy may shrink with its network. So the network keeps the channels that the copy returns or passes on."""
    root = tracer.ledger.roots()
    for pair in pairs:
        for copy, original in (pair.paths, pair.paths[::-1]):
            if f"{copy}." not in prefixes or not original:
                continue
            is_needed = np.zeros(len(root), bool)
            for labels, reason in tracer.ledger.freezes:
                is_needed[root[labels]] |= reason.kind == OUTPUT
            for key, axes in tracer.tensors.items():
                if not key.startswith(tuple(prefixes)):
                    for axis in axes:
                        is_needed[root[axis if axis is not None else []]] = True
            reason = FreezeReason(OP, f"is needed at its full width from the copy '{copy}'")
            for key, axes in list(tracer.tensors.items()):
                if not key.startswith(f"{copy}."):
                    continue
                counterpart = tracer.tensors.get(original + key.removeprefix(str(copy)), [])
                for theirs, ours in zip(axes, counterpart, strict=False):
                    if (
                        theirs is not None
                        and ours is not None
                        and len(theirs) == len(ours)
                        and is_needed[root[theirs]].any()
                    ):
                        tracer.ledger.freeze(ours[is_needed[root[theirs]]], reason)


def _runs_only(prefixes: tuple[str, ...], program: Program, copy: nn.Module) -> bool:
    """Whether the program runs only layers under these paths, as a `forward` that serves an average does."""
    if not prefixes:
        return False
    tracer = Tracer()
    with suppress_model_errors(), isolated(), tracer.watch(copy):
        program.run(copy)
    return all(layer.weight.startswith(prefixes) for layer in tracer.layers.values())
