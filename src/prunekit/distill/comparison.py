"""Computing a term's loss from its recorded tensors."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from prunekit.distill.losses.base import DistillationLoss, learning_target
from prunekit.distill.taps import Feature
from prunekit.distill.terms import Tap, Term, as_tap
from prunekit.errors import ConfigError
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.names import listing


def paired(term: Term, student: list[Feature], teacher: list[Feature]) -> list[tuple[Feature, Feature]]:
    student = _without_task_losses(as_tap(term.student), student)
    teacher = _without_task_losses(as_tap(term.teacher), teacher)
    if len(student) != len(teacher):
        raise ConfigError(
            f"{as_tap(term.student)} gave {len(student)} tensors in the student, and {as_tap(term.teacher)} gave "
            f"{len(teacher)} in the teacher. Choose among them with Tap(path, key=..., call=...), or run the teacher "
            "differently with teacher_forward."
        )
    by_place = {feature.place: feature for feature in teacher}
    if all(feature.place in by_place for feature in student):
        teacher = [by_place[feature.place] for feature in student]  # dicts may have been filled in another order
    return list(zip(student, teacher, strict=True))


def _without_task_losses(tap: Tap, features: list[Feature]) -> list[Feature]:
    """Drop the task's own losses, which some models return beside their predictions."""
    depth = len(tap.address)

    def is_named_loss(feature: Feature) -> bool:
        return any("loss" in str(key).lower() for key in feature.place[1][depth:])

    predictions = [feature for feature in features if feature.tensor.ndim and not is_named_loss(feature)]
    if len(predictions) == len(features):
        return features
    if not any(map(is_named_loss, features)):
        return predictions or features
    addresses = list(dict.fromkeys(feature.place[1] for feature in predictions))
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


def compare(term: Term, student: Tensor, teacher: Tensor, arguments: dict[str, Any]) -> Tensor:
    """The unweighted loss of one pair, through the connectors."""
    student = _connect(term.student_connectors, student, "student")
    teacher = _connect(term.teacher_connectors, teacher, "teacher")
    differ = student.shape != teacher.shape
    # A loss of the user's own may compare unequal shapes on purpose; torch's would broadcast them.
    if differ and (isinstance(term.loss, DistillationLoss) or _is_torchs(term.loss)):
        raise _mismatch(student, teacher)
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
