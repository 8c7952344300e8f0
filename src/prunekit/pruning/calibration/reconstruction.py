"""Refitting the layers that lose inputs, on a scratch copy, so that their outputs stay what they were."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prunekit.analysis import Analysis
from prunekit.errors import warn
from prunekit.graph.groups import Units
from prunekit.graph.tape import Value, record
from prunekit.pruning.calibration.parametrized import parameters_for
from prunekit.pruning.calibration.patches import as_matrix, write_matrix
from prunekit.pruning.calibration.readers import Activation, LayerCalls, Reader, Survey, readers_of
from prunekit.pruning.calibration.regressions import Gathered, Gatherer, fit_one_pass, folding, units_of, widths_of
from prunekit.pruning.calibration.replay import Replay
from prunekit.pruning.calibration.ridge_fit import RidgeFit
from prunekit.pruning.calibration.samples import Calibration, choose_path
from prunekit.pruning.calibration.statistics import Regression
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.names import listing


@dataclass
class Repair:
    """A cut, and the weights that make up for it.

    Attributes:
        values: What tensors are to hold once the units have gone, by state_dict key.
        moved: How far the model's outputs move by it, relative to their spread, if the method has measured that.
        agreement: Likewise, the share of the model's predictions that it leaves unchanged.
        levels: Those of the analysis's sites, if it changes any.
    """

    units: Units
    values: dict[str, Tensor]
    moved: float | None = None
    agreement: float | None = None
    levels: np.ndarray | None = None

    @property
    def is_empty(self) -> bool:
        return not len(self.units) and self.levels is None

    @torch.no_grad()
    def write(self, model: nn.Module, averages: Sequence[nn.Module] = ()) -> None:
        """Into a model that has been cut. Averages of its weights move by as much, so they stay averages."""
        own, others = named_tensors(model), [named_tensors(average) for average in averages]
        for key, value in self.values.items():
            tensor = own[key].tensor
            for average in (slots[key].tensor for slots in others):
                moved = value + (average.to(value) - tensor) if isinstance(tensor, nn.Parameter) else value
                average.copy_(moved)
            tensor.copy_(value)


class _Solution(NamedTuple):
    """What a reader's matrix is to be, and what to add to its outputs. Without a regression, it is to stay as it is."""

    weight: Tensor
    shift: Tensor
    regression: Regression | None


class Reconstruction:
    """A scratch copy of the dense model that is refitted and cut step by step. It shares what is unchanged.

    Args:
        samples: Some of the gatherer's slices, if it is to run on those alone.

    Attributes:
        model, analysis: The copy, as pruned so far.
    """

    def __init__(
        self, gatherer: Gatherer, analysis: Analysis, survey: Survey, samples: Calibration | None = None
    ) -> None:
        self.gatherer, self.survey, self.readers = gatherer, survey, survey.readers
        self.calibration = gatherer.calibration if samples is None else samples
        self.model, self.analysis = scratch_copy(self.calibration.dense, share_parameters=True), replace(analysis)
        self._replay = Replay(self.model, self.calibration, survey.rules)
        self._at_first, self._changed = replace(analysis), set[str]()
        self._computed: dict[Reader, _Solution] = {}  # which wait for the cut: it changes what their parameters give

    def stays(self, units: Units) -> Tensor:
        return self.gatherer.stays(self.analysis, units)

    def gather(self, readers: Sequence[Reader], **options: Any) -> dict[Reader, Gathered]:
        """From the copy as it is now. The options are those of `Gatherer.gather`."""
        return self.gatherer.gather(self._replay, self.analysis, readers, **options)

    def in_forward_order(
        self,
        readers: Sequence[Reader],
        involved: Callable[[list[Reader]], list[Reader]] = list,
        **options: Any,
    ) -> Iterator[tuple[list[Reader], dict[Reader, Gathered]]]:
        """Turns of readers, each with their regressions against the dense model, for the caller to refit.

        A reader's turn follows those of the readers ahead of it, so it reads what they give once they are refitted, and
        makes up for their errors too. Readers that do not feed one another share a turn.

        Args:
            involved: The readers whose regressions a turn needs, if those are more than its own.
            options: For `Gatherer.gather`.
        """
        waiting = list(readers)
        while waiting:
            unsettled = {name for reader in waiting for name in reader.layers}
            ready = [reader for reader in waiting if unsettled.isdisjoint(reader.upstream.difference(reader.layers))]
            turn = (ready or waiting)[:1]
            for reader in ready[1:]:
                together = involved([*turn, reader])
                if together == involved(turn) or fit_one_pass(self.analysis, together):
                    turn.append(reader)
            changing = {key for reader in waiting for key in reader.keys}
            yield turn, self.gather(involved(turn), against_dense=True, changing=changing, **options)
            waiting = [reader for reader in waiting if reader not in turn]

    def refit_to_dense(self, readers: Sequence[Reader]) -> None:
        """Bring these readers, whose inputs have changed but are all there, back toward the dense model's outputs."""
        unfolded = [reader for reader in readers if folding(self.analysis, reader) is None]
        for _, gathered in self.in_forward_order(unfolded, projected=True):
            while gathered:
                self.refit(*gathered.popitem(), self.analysis.alive)

    def refit_to_own_outputs(self, readers: Sequence[Reader], alive: np.ndarray, **options: Any) -> None:
        """Refit each reader to what it gives today, so that one pass serves many. The options are `RidgeFit`'s."""
        waiting = [reader for reader in readers if reader.weights]
        while waiting:  # the last layers first, so that those still waiting see inputs that no refit has touched
            together = [waiting.pop()]
            while waiting and fit_one_pass(self.analysis, [*together, waiting[-1]]):
                together.append(waiting.pop())
            found = self.gather(together)
            while found:
                self.refit(*found.popitem(), alive, **options)

    def refit(self, reader: Reader, gathered: Gathered, alive: np.ndarray, **options: Any) -> None:
        """Give the reader's layers their best weights on the units that are `alive`. Call `cut` after it."""
        if reader.weights:
            fit = RidgeFit(gathered.regression, alive, **options)
            if gathered.rows is not None:
                fit.match_activations(gathered.load_rows, _Activations(self, reader), self.calibration.ranks)
            self.assign(reader, gathered.regression, *fit.result())

    @torch.no_grad()
    def assign(self, reader: Reader, regression: Regression, weight: Tensor, shift: Tensor) -> None:
        """Give the reader's layers this matrix of weights, and add `shift` to their outputs."""
        weight, shift = (self.calibration.ranks.agree_on_tensor(tensor) for tensor in (weight, shift))
        if reader.is_computed:
            self._computed[reader] = _Solution(weight, shift, regression)
            return
        tensors, widths = self.own_tensors(reader.keys), widths_of(self.analysis, reader)
        for name, (key,), matrix in zip(reader.layers, reader.weights, weight.split(widths, 1), strict=True):
            write_matrix(tensors[key], self.analysis.graph.layers[name].kind, matrix)
        _shift(tensors, reader, shift.split(widths))

    def own_tensors(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """These tensors of the copy, no longer shared with the model, to write into. They join the result."""
        self._replay.note_change(keys)
        self._changed.update(keys)
        tensors = {}
        for key in keys:
            path, _, name = key.rpartition(".")
            tensor = getattr(module := self.model.get_submodule(path), name)
            tensors[key] = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                tensors[key] = nn.Parameter(tensors[key], requires_grad=tensor.requires_grad)
            setattr(module, name, tensors[key])
        return tensors

    @contextmanager
    def trial(self, keys: Collection[str]) -> Iterator[None]:
        """Whatever is assigned to these tensors inside is undone afterwards."""
        slots, changed = named_tensors(self.model), set(self._changed)
        try:
            yield
        finally:
            self._changed = changed
            for module, name, tensor in (slots[key] for key in keys):
                setattr(module, name, tensor)

    def zeros_stand_for_cut(self, groups: Collection[int], refitted: Collection[Reader]) -> bool:
        """Whether, with these readers refitted, the copy already gives what it will give once the groups are cut."""
        graph = self.analysis.graph
        zeroed = {name for reader in refitted if reader.weights and not reader.is_computed for name in reader.layers}
        return all(graph.groups[index].is_exact for index in groups) and zeroed.issuperset(readers_of(graph, groups))

    @torch.no_grad()
    def cut(self, alive: np.ndarray, levels: np.ndarray | None = None) -> None:
        """Shrink the copy to these units, and take its sites to these levels."""
        before, units = replace(self.analysis), np.flatnonzero(self.analysis.alive & ~alive)
        if len(units) or not (levels is None or np.array_equal(levels, before.levels)):
            for reader in self.readers:
                # Its weight may be normalised over the entries that go.
                if reader.is_computed and reader.weights and not _kept(before, alive, reader)[1].all():
                    self._hold_weight(reader)
            self.analysis.remove(self.model, units, levels=levels)
            self.readers = [reader for reader in self.readers if reader.name in self.analysis.graph.layers]
            self._replay = Replay(self.model, self.calibration, self.survey.rules)
        while self._computed:
            self._assign_computed(*self._computed.popitem(), before)

    def _tensors(self) -> dict[str, Tensor]:
        return {key: slot.tensor for key, slot in named_tensors(self.model).items()}

    def _hold_weight(self, reader: Reader) -> None:
        if reader not in self._computed:
            layers, tensors = self.analysis.graph.layers, self._tensors()
            found = [as_matrix(w.computed(tensors), layers[name].kind) for name, w in self._weights_of(reader).items()]
            if all(self.calibration.ranks.gathered(len(found) == len(reader.layers))):
                weight = torch.cat(found, 1)
                self._computed[reader] = _Solution(weight, torch.zeros_like(weight[0]), None)

    def _assign_computed(self, reader: Reader, solution: _Solution, before: Analysis) -> None:
        wanted, shift, regression = solution
        masks = _kept(before, self.analysis.alive, reader)
        rows, outputs = (torch.as_tensor(np.flatnonzero(mask), device=wanted.device) for mask in masks)
        gram = regression.gram(rows, rows, wanted.dtype) if regression and type(regression) is Regression else None
        widths, weights = widths_of(self.analysis, reader), self._weights_of(reader)
        own, reached = self.own_tensors(reader.keys), list(wanted[rows][:, outputs].split(widths, 1))
        for position, (name, keys) in enumerate(zip(reader.layers, reader.weights, strict=True)):
            if name in weights:
                kind = self.analysis.graph.layers[name].kind
                values, reached[position] = parameters_for(
                    weights[name], kind, self._tensors(), keys, reached[position], gram
                )
                for key in keys:
                    own[key].copy_(values[key])
        if regression:
            missed = wanted[:, outputs]
            missed[rows] -= torch.cat(reached, 1)
            _shift(own, reader, (shift[outputs] + regression.means(missed)).split(widths))
        for tensor in own.values():
            tensor.copy_(self.calibration.ranks.agree_on_tensor(tensor.detach()))

    def _weights_of(self, reader: Reader) -> dict[str, Value]:
        """How the copy computes the reader's weights today, from the first pass in which it runs."""
        choose_path(self.model, training=reader.training)
        for batch in (*self.calibration.examples(), *self.calibration):
            with isolated(batch.seed):
                calls = LayerCalls()
                tape = record(self.model, batch.program(), calls, lambda tape: tape.calls.keys() >= {*reader.layers})
            if found := {name: calls.parts[tape.calls[name][0]].weight for name in reader.layers if name in tape.calls}:
                return found
        return {}

    def warn_of_gaps(self) -> None:
        """Name the rows that were left out, and the layers that have lost inputs and that no sample reached."""
        if self.calibration.ranks.rank:
            return
        if self.gatherer.left_out:
            warn(f"{self.gatherer.left_out} patches with NaN or infinite values were left out of the calibration.")
        graph = self.analysis.graph
        losing = readers_of(graph, graph.groups_in(self._gone()))
        if unseen := [name for name in losing if name not in self.gatherer.rows_seen]:
            warn(
                f"These layers lose inputs, and no calibration sample reaches them, so they are not refitted: "
                f"{listing(unseen)}. Calibrate on data that does, fine-tune the model, or exclude them."
            )

    def result(self) -> Repair:
        tensors = self._tensors()
        values = {key: tensors[key].detach() for key in sorted(self._changed)}
        levels = None if np.array_equal(self.analysis.levels, self._at_first.levels) else self.analysis.levels
        return Repair(self._gone(), values, levels=levels)

    def _gone(self) -> Units:
        return np.flatnonzero(self._at_first.alive & ~self.analysis.alive)


def _kept(analysis: Analysis, alive: np.ndarray, reader: Reader) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows and of the columns of the reader's matrix that stay."""
    outputs = np.concatenate([analysis.left(analysis.graph.layers[name].outputs) for name in reader.layers])
    return alive[units_of(analysis, reader)], alive[outputs]


def _shift(tensors: dict[str, Tensor], reader: Reader, shifts: Sequence[Tensor]) -> None:
    for key, shift in zip(reader.shifts, shifts, strict=False):
        tensors[key].add_(shift.to(tensors[key]), alpha=-1 if key.endswith("running_mean") else 1)


class _Activations:
    """The activation functions of a reader's layers, where they have one, for the channels that are left."""

    def __init__(self, work: Reconstruction, reader: Reader) -> None:
        like, self._parts = next(work.model.parameters()), []
        for name in reader.layers:
            stays = work.stays(work.analysis.graph.layers[name].outputs)
            activation = reader.activations.get(name) or Activation.identity(len(stays))
            self._parts.append(activation.of_channels(stays, like))
        self.scale = torch.cat([part.scale for part in self._parts])

    def __call__(self, rows: Tensor) -> Tensor:
        if len(self._parts) == 1:
            return self._parts[0](rows)
        columns = rows.split([len(part.scale) for part in self._parts], 1)
        return torch.cat([part(own) for part, own in zip(self._parts, columns, strict=True)], 1)
