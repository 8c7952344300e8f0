"""Making terms of the outputs and features that both networks have."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor

from prunekit.distill.automatic.choice import ChosenTerm, TermChoice
from prunekit.distill.automatic.heads import Head, LossGraph
from prunekit.distill.automatic.matching import Matching
from prunekit.distill.automatic.module_outputs import ModuleCall, ModuleOutput, ModuleOutputs
from prunekit.distill.automatic.weights import (
    FEATURES_WEIGHT,
    VALUES,
    OutputLoss,
    best_fit,
    output_loss,
    teacher_factor,
)
from prunekit.distill.terms import Tap
from prunekit.errors import ConfigError, warn
from prunekit.utils.names import listing
from prunekit.utils.torch_compat import DropoutNd

Pairs = dict[ModuleOutput, ModuleOutput]  # the student's tensors at one tap, and the teacher's counterparts
_NEGLIGIBLE = 1e-6  # of all outputs' `loss_range`
_STAGES = 3  # earlier ones are large to compare, and far from what the task needs


class TermSelection:
    """Chooses the terms from one pass of each network."""

    def __init__(self, ours: ModuleOutputs, theirs: ModuleOutputs, graph: LossGraph, matching: Matching) -> None:
        self._ours, self._theirs, self._graph, self._matching = ours, theirs, graph, matching
        self._choice = TermChoice([])

    def choose(self, task_loss: Tensor, heads: list[Head], obstacle: ConfigError | None) -> TermChoice:
        """`obstacle` says why a part of the teacher has not run."""
        choice, is_copy = self._choice, self._matching.is_copy
        taps = self._output_taps(heads)
        losses = self._output_losses(task_loss, taps)
        loss_range = sum(loss.loss_range for loss in losses) or abs(task_loss.item()) or 1.0
        factor = teacher_factor(best_fit(loss.fit for loss in losses)) if is_copy else 1.0

        for (_, outputs, pairs), loss in zip(taps, losses, strict=True):
            if pairs:
                # Boxes have no gradient in an empty image, and next to none while they overlap no object.
                weight = (
                    loss.weight if loss.loss_range > _NEGLIGIBLE * loss_range else loss_range / len(taps) / len(pairs)
                )
                weight *= min(factor, teacher_factor(loss.fit)) if is_copy else 1
                self._add(pairs, loss.kind, loss.loss, loss.options, weight, loss.channel_axis)
                if (delivery := self._matching.delivery(outputs[0])) and delivery not in choice.deliveries:
                    choice.deliveries.append(delivery)
        if is_copy:
            self._add_features(FEATURES_WEIGHT * factor * loss_range, may_be_padded=self._may_be_padded())

        left_out = listing([f"{ours[0].call.path!r} {tuple(ours[0].shape)}" for _, ours, pairs in taps if not pairs])
        if not choice.terms:
            returned = listing([str(tuple(out.shape)) for out in self._theirs.outputs if out.call.parent is None])
            raise obstacle or no_terms(
                f"the loss reads {left_out}, and the teacher has no module of that name and shape. It must then "
                f"return exactly one tensor in that shape, and it returns {returned or 'none'}"
            )
        if left_out and obstacle:
            warn(f"Distillation leaves out {left_out}. {obstacle}")
        elif left_out:
            choice.notes.append(f"The teacher has no counterpart of {left_out}.")
        if factor < 0.5:
            choice.notes.append(
                "The teacher, a copy of the student, predicted the first batch little better than chance, so the "
                f"weights are {factor:.0%} of the usual. Train the model before you prune and distil it."
            )
        return choice

    def _output_taps(self, heads: list[Head]) -> list[tuple[Head, list[ModuleOutput], Pairs]]:
        """One entry a term. A head that is shared by the levels of a pyramid, or by several views, is one term."""
        by_tap: dict[Tap, tuple[Head, dict[ModuleOutput, ModuleOutput | None]]] = {}
        for head in heads:
            is_logits = head.has_softmax or head.has_sigmoid
            options = [(form, self._matching.by_name(form)) for form in head.forms]
            options += [(form, self._matching.by_shape(form, logits=is_logits)) for form in head.forms]
            form, match = next((pair for pair in options if pair[1]), options[0])
            by_tap.setdefault(replace(self._ours.tap(form), call=None), (head, {}))[1][form] = match
        taps = []
        for tap, (head, matches) in by_tap.items():
            pairs = {form: match for form, match in matches.items() if match}
            counts = {self._theirs.calls[match.call.path] for match in pairs.values()}
            if counts == {len(pairs)} == {self._ours.calls[tap.path]}:
                taps.append((head, list(pairs), pairs))
            else:
                taps += [(head, [form], {form: match} if match else {}) for form, match in matches.items()]
        return taps

    def _output_losses(self, task_loss: Tensor, taps: list[tuple[Head, list[ModuleOutput], Pairs]]) -> list[OutputLoss]:
        def found(samples: int | None) -> list[OutputLoss]:
            return [output_loss(task_loss, head, ours, list(pairs.values()), samples) for head, ours, pairs in taps]

        losses = found(self._ours.samples)
        positional = [loss for loss in losses if loss.channel_axis is not None]
        boxes = [loss.share_read for loss in positional if loss.kind == VALUES]
        scores = [loss.share_read for loss in positional if loss.kind != VALUES]
        # A detector's loss reads far fewer boxes than scores. What it passes over is its choice, and no padding.
        return found(None) if boxes and scores and min(boxes) <= max(scores) / 2 else losses

    def _may_be_padded(self) -> bool:
        """Whether hidden layers may hold padding. Plain images have none, and are spared the search in each step."""
        shapes = [shape for term in self._choice.terms if term.channel_axis for shape in term.shapes.values()]
        has_sequences = any(len(shape) == 3 for shape in (*shapes, self._ours.input_shape or ()))
        return has_sequences or self._ours.takes_masks

    def _add_features(self, weight: float, *, may_be_padded: bool) -> None:
        trainable = self._graph.trainable()
        matches = {
            output: match
            for output in self._ours.outputs
            if output.node in trainable
            and not self._matching.delivery(output)
            and (match := self._matching.by_name(output))
        }
        ends = stage_ends(list(matches), self._ours.calls, self._ours.samples)
        for output in ends:
            kind, options = ("maps", {}) if output.channel_axis == 1 else ("tokens", {"axis": -1})
            axis = output.channel_axis if may_be_padded else None
            self._add({output: matches[output]}, kind, "RelativeMSE", options, weight / len(ends), axis)

    def _add(
        self, pairs: Pairs, kind: str, loss: str, options: dict[str, Any], weight: float, channel_axis: int | None
    ) -> None:
        output, match = next(iter(pairs.items()))
        student, teacher = self._ours.tap(output), self._theirs.tap(match)
        if len(pairs) > 1:
            student, teacher = replace(student, call=None), replace(teacher, call=None)
        shapes = {output.location: tuple(match.shape) for output, match in pairs.items()}
        weight = float(f"{weight:.4g}")  # so that the printed weight is the one in use
        self._choice.terms.append(ChosenTerm(student, teacher, kind, loss, options, weight, shapes, channel_axis))


def no_terms(reason: str) -> ConfigError:
    return ConfigError(
        f"No distillation terms could be chosen: {reason}. Say what to compare with "
        "terms=[Term(student=..., teacher=..., loss=...)], with a connector where the shapes differ."
    )


def stage_ends(candidates: list[ModuleOutput], calls: Counter[str], samples: int) -> list[ModuleOutput]:
    """For each of the last resolutions, the latest feature among those that the outermost modules return."""
    # The teacher drops nothing, so the student would learn to shrink what it keeps.
    noisy = {out.node for out in candidates if isinstance(out.call.module, DropoutNd) and out.call.module.p}
    best: dict[int, tuple[tuple[int, bool], ModuleOutput]] = {}
    for output in candidates:
        if not output.feeds_layer or output.is_passed_on or output.node in noisy or output.shape[0] != samples:
            continue
        positions = math.prod(output.shape[1:]) // output.shape[output.channel_axis]
        enclosing = list(output.call.enclosing())
        if positions == 1 or any(map(_is_block, enclosing)) or _is_from_inside_block(output):
            continue
        rank = (len(enclosing), calls[output.call.path] > 1)
        if positions not in best or rank <= best[positions][0]:
            best[positions] = (rank, output)
    ends = sorted((output for _, output in best.values()), key=candidates.index)
    ends = [output for output in ends if output.layers_before > 1] or ends  # a stem alone is no stage
    last_calls = {output.call for output in ends[-_STAGES:]}  # a pyramid comes with all its levels
    return [output for output in ends if output.call in last_calls]


def _is_from_inside_block(output: ModuleOutput) -> bool:
    """Whether a block made and used the tensor by itself, and only then handed it out, as it does a cache's keys."""
    return output.inner_reader is not None and any(map(_is_block, output.inner_reader.enclosing()))


def _is_block(call: ModuleCall) -> bool:
    """Whether the module keeps its input's shape. Inside it lie windows, heads and other shapes that are no stages."""
    return any(output.feeds_layer and output.shape in call.input_shapes[:1] for output in call.outputs)
