"""`Term`, `Tap` and `Delivery`: which values of the two networks are compared, and which are handed over."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunekit.errors import ConfigError
from prunekit.utils.nested import Address
from prunekit.utils.options import check_choice


@dataclass(frozen=True)
class Tap:
    """A module's input or output, which a term or a delivery reads.

    Args:
        path: A module's path, or "" for the network itself.
        input: Take the module's arguments, not its output.
        key: One item: a dict's key, a position, an argument's position or name, or a list of these to go deeper.
        call: One call of the module in a step, from 0, or from the end if negative. By default all, in order.
    """

    path: str
    input: bool = False
    key: int | str | Sequence[int | str] | None = None
    call: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise ConfigError(f"A tap takes a module's path, such as 'net.fc', not a {type(self.path).__name__}.")
        if self.call is not None and not isinstance(self.call, int):
            raise ConfigError(f"call must be the number of a call, not {self.call!r}.")
        if isinstance(self.key, list):
            object.__setattr__(self, "key", tuple(self.key))

    @property
    def address(self) -> Address:
        if self.key is None:
            return ()
        return (self.key,) if isinstance(self.key, int | str) else tuple(self.key)

    def __str__(self) -> str:
        keys = "".join(f"[{key!r}]" for key in self.address)
        call = "" if self.call is None else f" in call {self.call}"
        return f"the {'input' if self.input else 'output'}{keys} of {self.path!r}{call}"


@dataclass
class Term:
    """One distillation loss. Where the taps give several tensors, they are paired in order and the losses are summed.

    Args:
        student: A path from the student (the LightningModule), or a `Tap`.
        teacher: A path from the teacher, or a `Tap`.
        loss: Called as `loss(student, teacher)`. Its parameters, if any, are trained.
        weight: Multiplies the loss.
        name: What the weighted loss is logged as. The default is "distill_" and the student's path.
        student_connectors: Applied in order to the student's tensor.
        teacher_connectors: Applied in order to the teacher's tensor.
        loss_args: `loss_args(batch)` returns more keyword arguments for the loss, such as FGD's `boxes` and
            `image_size`, DKD's `labels` or KL's `weight`.
        skip_padding: Compare only the positions at which the task's loss has a gradient, each as a sample.
        channel_axis: For `skip_padding`: the axis of the channels or classes. The others hold the positions.
    """

    student: str | Tap
    teacher: str | Tap
    loss: nn.Module | Callable[..., Tensor]
    weight: float = 1.0
    name: str | None = None
    student_connectors: list[nn.Module] = field(default_factory=list)
    teacher_connectors: list[nn.Module] = field(default_factory=list)
    loss_args: Callable[[Any], dict[str, Any]] | None = None
    skip_padding: bool = False
    channel_axis: int = -1

    def __post_init__(self) -> None:
        as_tap(self.student), as_tap(self.teacher)
        if isinstance(self.loss, type) or not callable(self.loss):
            raise ConfigError(f"loss must be a loss object, such as KLDivergence(tau=4), not {self.loss!r}.")
        if not isinstance(self.weight, int | float) or not 0 <= self.weight < math.inf:
            raise ConfigError(f"A term's weight must be a number, zero or more, not {self.weight!r}.")
        for connectors in (self.student_connectors, self.teacher_connectors):
            if not isinstance(connectors, list | tuple) or not all(isinstance(c, nn.Module) for c in connectors):
                raise ConfigError(f"Connectors come as a list of nn.Module objects, not {connectors!r}.")
        if self.loss_args is not None and not callable(self.loss_args):
            raise ConfigError("loss_args must be a function that takes the batch and returns a dict.")
        if type(self.channel_axis) is not int:
            raise ConfigError(f"channel_axis must be the number of an axis, not {self.channel_axis!r}.")


@dataclass
class Delivery:
    """Replaces a value in one network with a deep copy of the other's, in every training step.

    Args:
        teacher: A path from the teacher, or a `Tap`.
        student: A path from the student, or a `Tap`.
        source: Which of the two gives: "teacher" or "student".
    """

    teacher: str | Tap
    student: str | Tap
    source: str = "teacher"

    def __post_init__(self) -> None:
        check_choice("source", self.source, ("teacher", "student"))
        if any(tap.call is not None and tap.call < 0 for tap in map(as_tap, (self.teacher, self.student))):
            raise ConfigError("A delivery happens before the last call is known: count its calls from 0.")


def as_tap(given: str | Tap) -> Tap:
    return given if isinstance(given, Tap) else Tap(given)


def check_terms(terms: Sequence[Term] | None, deliveries: Sequence[Delivery]) -> list[str]:
    """Check a user's terms and deliveries, and return the terms' names. Automatic terms have none yet."""
    if not isinstance(deliveries, Sequence) or not all(isinstance(item, Delivery) for item in deliveries):
        raise ConfigError("deliveries must be a list of Delivery objects.")
    if terms is None:
        if deliveries:
            raise ConfigError("Automatic terms make their own deliveries. Give `terms` as well, or leave both out.")
        return []
    if not isinstance(terms, Sequence) or not terms or not all(isinstance(term, Term) for term in terms):
        raise ConfigError(
            "terms must be a list of one Term or more: [Term(student=..., teacher=..., loss=...)]. "
            "Leave it out to have them chosen."
        )
    return term_names(terms)


def term_names(terms: Sequence[Term]) -> list[str]:
    """A different name for each term."""
    given = [term.name for term in terms if term.name]
    if repeated := [name for name in given if given.count(name) > 1]:
        raise ConfigError(f"Two terms are named {repeated[0]!r}. Each is logged under its name, so rename one.")
    names: list[str] = []
    for term in terms:
        stem = f"distill_{as_tap(term.student).path or 'output'}"
        options = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(terms) + 2))
        names.append(term.name or next(name for name in options if name not in names and name not in given))
    return names
