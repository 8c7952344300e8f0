"""The terms of one run: their values in each step, and which of them have had no effect."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.checkpoint import load_state
from prunekit.distill.alignment import ChannelAlignment, kept_by_location, term_modules
from prunekit.distill.losses.base import DistillationLoss, learning_target
from prunekit.distill.padding import real_positions, task_gradients, without_padding
from prunekit.distill.step_recording import StepRecording
from prunekit.distill.taps import Feature, Location, Taps
from prunekit.distill.targets import loss_arguments, needed_targets
from prunekit.distill.terms import Delivery, Tap, Term, as_tap, term_names
from prunekit.errors import ConfigError, UnsupportedError, warn
from prunekit.surgery.cut import Cut
from prunekit.surgery.edits import edits_of
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.names import listing

Gradients = dict[tuple[str, Location], Tensor]  # of the task's loss, by a term's name and its tensor


class TermLosses:
    """Computes each term from a recorded step, at the channels that the student has kept.

    Args:
        optional: The indices of the terms that end once a cut has removed their tensor, or some of its positions.
    """

    def __init__(
        self, student: nn.Module, terms: Sequence[Term], deliveries: Sequence[Delivery], optional: Sequence[int] = ()
    ) -> None:
        self.terms, self.deliveries, self._student, self._optional = terms, deliveries, student, optional
        self.names = term_names(terms)
        self.modules = term_modules(terms)
        self._taps = Taps(student, "student")  # never attached: they only locate the tensors in a pruner's cuts
        for tap in [term.student for term in terms] + [delivery.student for delivery in deliveries]:
            self._taps.record(as_tap(tap))
        self.alignment = ChannelAlignment(self.terms, self._taps)
        self._targets = [needed_targets(term) for term in terms]
        self.unused = list(self.names)
        self._has_gradient: dict[str, bool] = {}
        self._unreachable: set[str] = set()  # the terms at whose tensors the task's gradient cannot be asked for

    def compute(self, recording: StepRecording, task_loss: Tensor | None, device: torch.device) -> dict[str, Tensor]:
        gradients = self._task_gradients(recording.student, task_loss)
        return {name: self._loss(index, recording, gradients, device) for index, name in enumerate(self.names)}

    def _task_gradients(self, student: Taps, task_loss: Tensor | None) -> Gradients:
        sources = {
            (name, feature.location): student.source(feature)
            for name, term in zip(self.names, self.terms, strict=True)
            if term.skip_padding and name not in self._unreachable
            for feature in student.features(as_tap(term.student))
            if feature.tensor.requires_grad and feature.tensor.ndim
        }
        if not sources:
            return {}
        if not isinstance(task_loss, Tensor):
            raise ConfigError("Padding is found from the task's loss. Call distiller.losses(loss) in every step.")
        found = dict(zip(sources, task_gradients(task_loss, list(sources.values())), strict=True))
        for name, error in {name: each for (name, _), each in found.items() if isinstance(each, RuntimeError)}.items():
            self._unreachable.add(name)
            warn(f"The distillation term {name!r} counts padding too: the task's gradient there is unknown. {error}")
        return {key: each for key, each in found.items() if isinstance(each, Tensor)}

    def _loss(self, index: int, recording: StepRecording, gradients: Gradients, device: torch.device) -> Tensor:
        term, name = self.terms[index], self.names[index]
        ours = recording.student.features(as_tap(term.student))
        theirs = recording.teacher.features(as_tap(term.teacher))
        if index in self._optional and _positions(ours) != _positions(theirs) and edits_of(self._student):
            self.unused = [other for other in self.unused if other != name]
            ours = []
        if not ours or not theirs:
            return torch.zeros((), device=device)
        try:
            pairs = paired(term, ours, theirs)
            if name in self.unused:
                check_not_constant(term, [student.tensor for student, _ in pairs])
                self.unused.remove(name)
            arguments = loss_arguments(term, self._targets[index], recording.batch, recording.detector, len(pairs))
            masks = [_mask(term, gradients.get((name, student.location))) for student, _ in pairs]
            first, *others = (
                compare(term, *self.alignment.align(index, student, teacher.tensor), keywords, is_real)
                for (student, teacher), keywords, is_real in zip(pairs, arguments, masks, strict=True)
            )
        except ConfigError as error:
            raise ConfigError(f"Term {name!r}: {error}") from error.__cause__
        if torch.is_grad_enabled() and not self._has_gradient.get(name):
            self._has_gradient[name] = any(student.tensor.requires_grad for student, _ in pairs)
        total = sum(others, first)
        return total if term.weight == 1 else term.weight * total

    def idle_terms(self) -> dict[str, str]:
        """For each term that has taught the student nothing so far, why not and what to do."""
        unused = (
            "has never recorded anything, and was zero in every step so far. Check that the training step calls the "
            "student's module, and that the teacher calls its own in eval mode."
        )
        frozen = (
            "has given the student no gradient so far: its tap is frozen, detached or under no_grad. Tap a later "
            "layer, or unfreeze the earlier ones."
        )
        return dict.fromkeys(self.unused, unused) | {
            name: frozen for name, has in self._has_gradient.items() if not has
        }

    def check_deliveries(self, cut: Cut) -> None:
        for tap in (as_tap(delivery.student) for delivery in self.deliveries):
            if any(kept_by_location(cut, self._taps, tap).values()):
                raise UnsupportedError(
                    f"Pruning removed channels from {tap}, which a delivery needs at the teacher's width. "
                    f"Pass exclude=[{tap.path!r}] to the pruner."
                )

    def follow(self, cut: Cut, optimizers: Iterable[Optimizer]) -> None:
        self.alignment.follow(cut, optimizers)

    def state_dict(self) -> dict[str, Any]:
        return {
            "terms": list(self.names),
            "modules": self.modules.state_dict(),
            "narrowing": self.alignment.state_dict(),
            "unused": list(self.unused),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_state(self.modules, state["modules"], source="The checkpoint's set of connectors")
        self.alignment.load_state_dict(state["narrowing"])
        self.unused = list(state["unused"])


def _mask(term: Term, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.ndim < 2 or not -gradient.ndim <= term.channel_axis < gradient.ndim:
        raise ConfigError(f"shape {tuple(gradient.shape)} has no positions beside channel_axis={term.channel_axis}.")
    return real_positions(gradient, term.channel_axis)


def _positions(features: list[Feature]) -> list[tuple[int, ...]]:
    """The sizes of maps, or the number of tokens."""
    return [tuple(x.shape[2:] if x.ndim > 3 else x.shape[1:2]) for x in (feature.tensor for feature in features)]


def paired(term: Term, student: list[Feature], teacher: list[Feature]) -> list[tuple[Feature, Feature]]:
    student = _without_task_losses(as_tap(term.student), student)
    teacher = _without_task_losses(as_tap(term.teacher), teacher)
    if len(student) != len(teacher):
        raise ConfigError(
            f"{as_tap(term.student)} gave {len(student)} tensors in the student, and {as_tap(term.teacher)} gave "
            f"{len(teacher)} in the teacher. Choose among them with Tap(path, key=..., call=...), or run the teacher "
            "differently with teacher_forward."
        )
    by_location = {feature.location: feature for feature in teacher}
    if all(feature.location in by_location for feature in student):
        teacher = [by_location[feature.location] for feature in student]  # dicts may have been filled in another order
    return list(zip(student, teacher, strict=True))


def _without_task_losses(tap: Tap, features: list[Feature]) -> list[Feature]:
    """Drop the task's own losses, which some models return beside their predictions."""
    depth = len(tap.address)

    def is_named_loss(feature: Feature) -> bool:
        return any("loss" in str(key).lower() for key in feature.location[1][depth:])

    predictions = [feature for feature in features if feature.tensor.ndim and not is_named_loss(feature)]
    if len(predictions) == len(features):
        return features
    if not any(map(is_named_loss, features)):
        return predictions or features
    addresses = list(dict.fromkeys(feature.location[1] for feature in predictions))
    if len({address[: depth + 1] for address in addresses}) != 1:
        keys = listing([repr(address[0] if len(address) == 1 else list(address)) for address in addresses])
        fix = f"Choose one with Tap({tap.path!r}, key=...): {keys}." if keys else "Tap the layer that predicts."
        raise ConfigError(f"{tap} holds the task's loss, and {'several' if keys else 'no'} predictions. {fix}")
    return predictions


def check_not_constant(term: Term, tensors: list[Tensor]) -> None:
    """Refuse a loss that can give no gradient on any of the student's tensors."""
    if isinstance(term.loss, DistillationLoss) and not term.student_connectors:
        reasons = [term.loss.why_constant(tensor.shape) for tensor in tensors]
        if all(reasons):
            raise ConfigError(f"{type(term.loss).__name__} is constant on {tuple(tensors[0].shape)}: {reasons[0]}.")


def compare(term: Term, student: Tensor, teacher: Tensor, arguments: dict[str, Any], is_real: Tensor | None) -> Tensor:
    """The unweighted loss of one pair, through the connectors, and at the positions that `is_real` marks."""
    student = _connect(term.student_connectors, student, "student")
    teacher = _connect(term.teacher_connectors, teacher, "teacher")
    differ = student.shape != teacher.shape
    # A loss of the user's own may compare unequal shapes on purpose; torch's would broadcast them.
    if differ and (isinstance(term.loss, DistillationLoss) or _is_torchs(term.loss)):
        raise _mismatch(student, teacher)
    if is_real is not None:
        if any(x.movedim(term.channel_axis, -1).shape[:-1] != is_real.shape for x in (student, teacher)):
            raise ConfigError(
                f"skip_padding needs the student's positions, {tuple(is_real.shape)}, on both sides, and the shapes "
                f"are {tuple(student.shape)} and {tuple(teacher.shape)}. Check channel_axis and the connectors."
            )
        student, teacher = (without_padding(x, is_real, term.channel_axis) for x in (student, teacher))
    if not student.numel() and not differ:
        return student.sum()  # no regions of interest, say: a mean would be NaN
    try:
        with learning_target() if term.teacher_connectors else nullcontext():
            loss = term.loss(student, teacher, **arguments)
    except RuntimeError as error:
        raise_machine_failure(error)
        if differ:
            raise _mismatch(student, teacher) from error
        raise
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"the loss must return a tensor of one number, not {found}. Choose another reduction.")
    return loss.squeeze() if loss.ndim else loss


def _is_torchs(loss: object) -> bool:
    return (getattr(loss, "__module__", None) or "").startswith("torch.")


def _connect(connectors: list[nn.Module], features: Tensor, role: str) -> Tensor:
    if connectors and _works_in_place(connectors[0]):
        features = features.clone()  # another term may share the tap
    for connector in connectors:
        try:
            features = connector(features)
        except (RuntimeError, ValueError) as error:
            raise_machine_failure(error)
            raise ConfigError(
                f"the {role}'s {type(connector).__name__} cannot take the shape {tuple(features.shape)}: {error}"
            ) from error
    return features


def _works_in_place(connector: nn.Module) -> bool:
    return any(getattr(module, "inplace", False) for module in connector.modules())


def _mismatch(student: Tensor, teacher: Tensor) -> ConfigError:
    ours, theirs = tuple(student.shape), tuple(teacher.shape)
    connectors = []
    if len(ours) == len(theirs) == 4 and ours[0] == theirs[0]:
        if ours[1] != theirs[1]:
            connectors.append(f"ConvConnector({ours[1]}, {theirs[1]})")
        if ours[2:] != theirs[2:]:
            connectors.append(f"ResizeConnector({theirs[2:]})")
    elif ours and theirs and ours[:-1] == theirs[:-1]:
        connectors.append(f"nn.Linear({ours[-1]}, {theirs[-1]})")
    if connectors:
        fix = f"Add {' and '.join(connectors)} to student_connectors."
    else:
        fix = "Tap layers that correspond, add a connector, or give both networks the same rows with a Delivery."
    return ConfigError(f"the student's tensor has shape {ours} and the teacher's {theirs}. {fix}")
