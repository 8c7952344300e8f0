"""The first step of automatic distillation, which shows what to compare."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.distill.automatic.choice import Choice, ChosenTerm
from prunekit.distill.automatic.features import stage_ends
from prunekit.distill.automatic.loss_graph import LossGraph
from prunekit.distill.automatic.matching import Matching
from prunekit.distill.automatic.module_outputs import ModuleOutputs, Output
from prunekit.distill.automatic.outputs import Head, find_heads
from prunekit.distill.automatic.weights import output_loss
from prunekit.distill.step_recording import StepRecording
from prunekit.distill.terms import Tap
from prunekit.errors import ConfigError, warn
from prunekit.surgery.cut import Cut
from prunekit.utils.isolation import eager
from prunekit.utils.names import listing
from prunekit.utils.ranks import Ranks

FEATURES_WEIGHT = 4  # all the features together, in units of what the outputs have at stake
_TRAINED_SKILL = 0.2  # a copy of the student that predicts the labels less well than this counts for less
_LEAST_TRUST = 0.02

Pairs = dict[Output, Output | None]  # the student's tensors at one tap, and the teacher's counterparts


class TermSearch(StepRecording):
    """Records what every module of both networks returns in one step, and chooses terms from that.

    Attributes:
        cuts: What a pruner has removed from the student before that step.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        teacher_forward: Callable[[Any, Any], Any] | None,
        is_own_copy: bool,
    ) -> None:
        super().__init__(student, teacher, [], [], teacher_forward)
        self.cuts: list[Cut] = []
        self._is_own_copy = is_own_copy
        self._ours, self._theirs = ModuleOutputs(student, in_graph=True), ModuleOutputs(teacher, in_graph=False)

    def attach(self, undo: ExitStack) -> None:
        super().attach(undo)
        self._ours.attach(undo)
        self._theirs.attach(undo)

    def clear(self) -> None:
        super().clear()
        self._ours.clear()
        self._theirs.clear()

    def _set_active(self, active: bool) -> None:
        super()._set_active(active)
        self._ours.active = active

    def choose(self, task_loss: Tensor, ranks: Ranks) -> Choice:
        """Rank 0's terms for the watched step."""
        self._set_active(False)
        result: Choice | ConfigError
        try:
            result = self._choose(task_loss, is_loud=ranks.rank == 0)
        except ConfigError as error:
            result = error
        result = ranks.agree(result)
        if isinstance(result, ConfigError):
            raise result
        return result

    def _choose(self, task_loss: Tensor, *, is_loud: bool) -> Choice:
        graph = LossGraph(task_loss)
        heads = find_heads(self._ours.outputs, graph)
        if not heads or self._ours.input_shape is None:
            raise _no_terms("the loss reads no output of a trainable layer of the student")
        self._theirs.wanted, self._theirs.active = {form.shape for head in heads for form in head.forms}, True
        with eager():
            obstacle = self.run_whole_teacher()
        self._theirs.active = False
        matching = Matching(self._ours, self._theirs, graph, self.cuts, self._is_own_copy)

        choice = Choice([])
        with torch.enable_grad(), torch.autocast(task_loss.device.type, enabled=False):
            stake, trust, unmatched = self._add_outputs(choice, task_loss.sum(), heads, matching)
        if matching.is_copy:
            self._add_features(choice, graph, matching, FEATURES_WEIGHT * trust * stake)
        for term in choice.terms:
            term.weight = float(f"{term.weight:.4g}")

        if not choice.terms:
            raise obstacle or _no_terms(self._mismatch(unmatched))
        if unmatched and obstacle and is_loud:
            warn(f"Distillation leaves out {listing(_described(unmatched))}. {obstacle}")
        elif unmatched:
            choice.notes.append(f"The teacher has no counterpart of {listing(_described(unmatched))}.")
        if trust < 0.5:
            choice.notes.append(
                "The teacher, a copy of the student, predicted the first batch little better than chance, so the "
                f"weights are {trust:.0%} of the usual. Train the model before you prune and distil it."
            )
        return choice

    def _add_outputs(
        self, choice: Choice, task_loss: Tensor, heads: list[Head], matching: Matching
    ) -> tuple[float, float, list[Output]]:
        """Returns what the outputs have at stake, how far the teacher is trusted, and the outputs that it lacks."""
        taps = self._output_taps(heads, matching)
        losses = [output_loss(task_loss, head, list(pairs)) for head, pairs in taps]
        stake = sum(loss.stake for loss in losses) or abs(task_loss.item()) or 1.0
        skills = [loss.skill for loss in losses if loss.skill is not None]
        trust = _trust(max(skills, default=None)) if matching.is_copy else 1.0
        unmatched = []
        for (_, pairs), loss in zip(taps, losses, strict=True):
            output = next(iter(pairs))
            if None in pairs.values():
                unmatched.append(output)
                continue
            # Boxes have no gradient in a batch without objects.
            weight = loss.weight or stake / len(taps) / len(pairs)
            weight *= min(trust, _trust(loss.skill)) if matching.is_copy else 1
            choice.terms.append(self._term(pairs, loss.kind, loss.loss, loss.options, weight))
            if (delivery := matching.delivery(output)) and delivery not in choice.deliveries:
                choice.deliveries.append(delivery)
        return stake, trust, unmatched

    def _output_taps(self, heads: list[Head], matching: Matching) -> list[tuple[Head, Pairs]]:
        """One entry a term. A head that is shared by the levels of a pyramid, or by several views, is one term."""
        by_tap: dict[Tap, tuple[Head, Pairs]] = {}
        for head in heads:
            is_logits = head.has_softmax or head.has_sigmoid
            twins = [(form, matching.by_name(form)) for form in head.forms]
            twins += [(form, matching.by_shape(form, logits=is_logits)) for form in head.forms]
            form, twin = next((pair for pair in twins if pair[1]), twins[0])
            by_tap.setdefault(replace(self._ours.tap(form), call=None), (head, {}))[1][form] = twin
        taps = []
        for tap, (head, pairs) in by_tap.items():
            paths = {twin and twin.call.path for twin in pairs.values()}
            is_whole = (
                len(paths) == 1 and len(pairs) == self._ours.calls[tap.path] == self._theirs.calls[paths.pop() or ""]
            )
            taps += [(head, pairs)] if is_whole else [(head, {form: twin}) for form, twin in pairs.items()]
        return taps

    def _add_features(self, choice: Choice, graph: LossGraph, matching: Matching, weight: float) -> None:
        candidates = [o for o in self._ours.outputs if o.edge.node in graph.nodes and not matching.delivery(o)]
        candidates = [output for output in candidates if matching.by_name(output)]
        ends = stage_ends(candidates, self._ours.calls, self._ours.input_shape[0])
        for output in ends:
            kind, options = ("maps", {}) if output.channel_axis == 1 else ("tokens", {"axis": -1})
            pairs = {output: matching.by_name(output)}
            choice.terms.append(self._term(pairs, kind, "RelativeMSE", options, weight / len(ends)))

    def _term(self, pairs: Pairs, kind: str, loss: str, options: dict[str, Any], weight: float) -> ChosenTerm:
        output, twin = next(iter(pairs.items()))
        taps = [self._ours.tap(output), self._theirs.tap(twin)]
        if len(pairs) > 1:
            taps = [replace(tap, call=None) for tap in taps]
        shapes = {output.place: tuple(twin.shape) for output, twin in pairs.items()}
        return ChosenTerm(taps[0], taps[1], kind, loss, options, weight, shapes)

    def _mismatch(self, unmatched: list[Output]) -> str:
        returned = [str(tuple(output.shape)) for output in self._theirs.outputs if output.call.parent is None]
        return (
            f"the loss reads {listing(_described(unmatched))}, and the teacher has no module of that name and shape. "
            f"It must then return exactly one tensor of logits or values in that shape, and it returns "
            f"{listing(returned) or 'none'}"
        )


def _trust(skill: float | None) -> float:
    return 1.0 if skill is None else min(1.0, max(_LEAST_TRUST, max(skill / _TRAINED_SKILL, 0) ** 2))


def _described(outputs: list[Output]) -> list[str]:
    return [f"{output.call.path!r} {tuple(output.shape)}" for output in outputs]


def _no_terms(reason: str) -> ConfigError:
    return ConfigError(
        f"No distillation terms could be chosen: {reason}. Say what to compare with "
        "terms=[Term(student=..., teacher=..., loss=...)], with a connector where the shapes differ."
    )
