"""The chosen terms as plain data, which a checkpoint can hold and a user can paste."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from prunekit.distill.losses.base import DistillationLoss
from prunekit.distill.losses.kl import KLDivergence
from prunekit.distill.losses.mse import RelativeMSE
from prunekit.distill.losses.sigmoid_kl import SigmoidKLDivergence
from prunekit.distill.taps import Location
from prunekit.distill.terms import Delivery, Tap, Term
from prunekit.errors import CheckpointError
from prunekit.utils.names import listing

# A checkpoint is data: it can name these classes and no others.
_LOSSES = {loss.__name__: loss for loss in (KLDivergence, RelativeMSE, SigmoidKLDivergence)}
FEATURE_KINDS = "maps", "tokens"  # of the terms on hidden layers, as opposed to those on what the loss reads


@dataclass
class ChosenTerm:
    """A `Term` as plain data."""

    student: Tap
    teacher: Tap
    kind: str  # what the tensors are, in words
    loss: str  # a class's name
    options: dict[str, Any]
    weight: float
    shapes: dict[Location, tuple[int, ...]]  # of the student's tensors, before any cut
    channel_axis: int | None = None  # only of a term that skips padding

    def padding_options(self) -> dict[str, Any]:
        return {} if self.channel_axis is None else {"skip_padding": True, "channel_axis": self.channel_axis}

    def make_loss(self) -> DistillationLoss:
        if self.loss not in _LOSSES:
            raise CheckpointError(f"The checkpoint's automatic terms name an unknown loss, {self.loss!r}.")
        loss: DistillationLoss = _LOSSES[self.loss](**self.options)
        return loss

    def __str__(self) -> str:
        options = ", ".join(f"{name}={json.dumps(value)}" for name, value in self.options.items())
        taps = f"{_as_code(self.student)}, {_as_code(self.teacher)}"
        padding = "".join(f", {name}={value}" for name, value in self.padding_options().items())
        return f"Term({taps}, {self.loss}({options}), weight={self.weight!r}{padding}),  # {self.kind}"


@dataclass
class TermChoice:
    """All that the first step decided."""

    terms: list[ChosenTerm]
    deliveries: list[Delivery] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repeats_step: bool = False  # whether the teacher runs the whole training step

    def make_terms(self) -> "ChosenTerms":
        terms = ChosenTerms(
            Term(term.student, term.teacher, term.make_loss(), term.weight, **term.padding_options())
            for term in self.terms
        )
        terms.code = self.as_code()
        return terms

    def to_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "TermChoice":
        def with_taps(item: Mapping[str, Any]) -> dict[str, Any]:
            return {**item, "student": Tap(**item["student"]), "teacher": Tap(**item["teacher"])}

        terms = [ChosenTerm(**with_taps(term)) for term in state["terms"]]
        deliveries = [Delivery(**with_taps(delivery)) for delivery in state["deliveries"]]
        return cls(terms, deliveries, list(state["notes"]), state["repeats_step"])

    def summary(self) -> str:
        """One line for the log."""
        paths: dict[str, dict[str, None]] = {}
        for term in self.terms:
            paths.setdefault(term.kind, {})[term.student.path or "the output"] = None
        kinds = "; ".join(f"{kind} of {listing(list(each))}" for kind, each in paths.items())
        return " ".join([f"Distilling {kinds} (printing `.terms` gives them as code).", *self.notes])

    def as_code(self) -> str:
        """Python that makes the same terms."""
        lines = [
            "# To change the automatic terms, paste this, and pass each name as an option.",
            *(f"# {note}" for note in self.notes),
            "from prunekit import Delivery, Tap, Term" if self.deliveries else "from prunekit import Tap, Term",
            f"from prunekit.losses import {', '.join(sorted({term.loss for term in self.terms}))}",
            "terms = [",
            *(f"    {term}" for term in self.terms),
            "]",
        ]
        if self.deliveries:
            ends = (f"{_as_code(delivery.teacher)}, {_as_code(delivery.student)}" for delivery in self.deliveries)
            lines += ["deliveries = [", *(f'    Delivery({taps}, source="student"),' for taps in ends), "]"]
        if self.repeats_step:
            lines.append("teacher_forward = lambda teacher, batch: teacher.training_step(batch, 0)")
        return "\n".join(lines)


class ChosenTerms(list[Term]):
    """Automatic terms. They print as the Python that makes them."""

    code = ""

    def __repr__(self) -> str:
        return self.code


def _as_code(tap: Tap | str) -> str:
    if isinstance(tap, str) or tap == Tap(tap.path):
        return json.dumps(getattr(tap, "path", tap))
    options = ["input=True"] if tap.input else []
    options += [f"{name}={json.dumps(value)}" for name in ("key", "call") if (value := getattr(tap, name)) is not None]
    return f"Tap({json.dumps(tap.path)}, {', '.join(options)})"
