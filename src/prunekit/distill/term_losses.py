"""The terms of one run: their values in each step, and which of them have had no effect."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.distill.alignment.connector_axes import term_modules
from prunekit.distill.alignment.kept_channels import ChannelAlignment, kept_by_place
from prunekit.distill.comparison import check_not_constant, compare, paired
from prunekit.distill.step_recording import StepRecording
from prunekit.distill.taps import Taps
from prunekit.distill.targets import loss_arguments, needed_targets
from prunekit.distill.teacher import load_resized
from prunekit.distill.terms import Delivery, Term, as_tap, term_names
from prunekit.errors import ConfigError, UnsupportedError
from prunekit.surgery.cut import Cut


class TermLosses:
    """Computes each term from a recorded step, at the channels that the student has kept."""

    def __init__(self, student: nn.Module, terms: Sequence[Term], deliveries: Sequence[Delivery]) -> None:
        self.terms, self.deliveries = list(terms), list(deliveries)
        self.names = term_names(terms)
        self.modules = term_modules(terms)
        self._taps = Taps(student, "student")  # never attached: they only locate the tensors in a pruner's cuts
        for place in [term.student for term in terms] + [delivery.student for delivery in deliveries]:
            self._taps.record(as_tap(place))
        self.alignment = ChannelAlignment(self.terms, self._taps)
        self._targets = [needed_targets(term) for term in terms]
        self.unused = list(self.names)
        self._has_gradient: dict[str, bool] = {}

    def compute(self, recording: StepRecording, device: torch.device) -> dict[str, Tensor]:
        return {name: self._loss(index, recording, device) for index, name in enumerate(self.names)}

    def _loss(self, index: int, recording: StepRecording, device: torch.device) -> Tensor:
        term, name = self.terms[index], self.names[index]
        ours = recording.student.features(as_tap(term.student))
        theirs = recording.teacher.features(as_tap(term.teacher))
        if not ours or not theirs:
            return torch.zeros((), device=device)
        try:
            pairs = paired(term, ours, theirs)
            if name in self.unused:
                check_not_constant(term, [student.tensor for student, _ in pairs])
                self.unused.remove(name)
            arguments = loss_arguments(term, self._targets[index], recording.batch, recording.detector, len(pairs))
            first, *others = (
                compare(term, *self.alignment.align(index, student, teacher.tensor), keywords)
                for (student, teacher), keywords in zip(pairs, arguments, strict=True)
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
            if any(kept_by_place(cut, self._taps, tap).values()):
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
        load_resized(self.modules, state["modules"], "connectors")
        self.alignment.load_state_dict(state["narrowing"])
        self.unused = list(state["unused"])
