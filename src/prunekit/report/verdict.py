"""What a pruning run ends with: the cost that it saved, and what that did to the user's own metrics."""

import re
from dataclasses import dataclass, field

from prunekit.report.numbers import aligned, score, short

# For a metric that no callback monitors, and so gives a mode to.
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|ppl|nll|\b(r?mse|mae|[wc]er)\b")
_HIGHER_IS_BETTER = re.compile(r"acc|iou|dice|precision|recall|psnr|ssim|bleu|rouge|\b(f1|m?ap|au(ro)?c|top)\d*\b")
_NOISE = 0.005  # as a share of the metric
_MOST_ROWS = 8


@dataclass
class Verdict:
    """Plain data, which checkpoints and reports hold.

    Attributes:
        resource: What the budget counts, in words.
        kept: The share of that which is left of the model that the run began with.
        params: That model's parameters, and today's.
        first_flops_kept: The share of the first dense model's FLOPs, if the run began with a pruned model.
        cuts: What was cut, in a phrase for each kind, if that is more than width.
        counted_on: What the cost is counted on, if that is a sequence or a mean.
        dense, after_cut, final: What validation logged; empty where it did not run.
        samples: The size of the validation set.
        agreement, moved: As for `AutoPruner`.
        modes: "min" or "max" for each metric that a callback monitors.
        best: The name of ModelCheckpoint's best file, if that holds the model straight after the cut.
    """

    resource: str = "FLOPs"
    kept: float = 1.0
    params: list[int] = field(default_factory=list)
    first_flops_kept: float | None = None
    dense: dict[str, float] = field(default_factory=dict)
    after_cut: dict[str, float] = field(default_factory=dict)
    final: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    agreement: float | None = None
    moved: float | None = None
    modes: dict[str, str] = field(default_factory=dict)
    best: str | None = None
    cuts: list[str] = field(default_factory=list)
    counted_on: str = ""

    def __str__(self) -> str:
        rows = self.rows()
        return "\n".join([self.cost(), *([aligned(rows)] if rows else []), *self.notes()])

    def cost(self) -> str:
        text = f"The model keeps {self.kept:.1%} of its {self.resource} {self.counted_on}".rstrip()
        if self.params:
            text += f", and {short(self.params[1])} of its {short(self.params[0])} parameters"
        if self.first_flops_kept is not None:
            text += f". It had been pruned before, and has {self.first_flops_kept:.1%} of the first dense model's FLOPs"
        return text + (f". What was cut: {'; '.join(self.cuts)}." if self.cuts else ".")

    def rows(self) -> list[list[str]]:
        """A heading and a row for each metric; nothing if there was no validation."""
        first = "dense" if self.first_flops_kept is None else "before"
        columns = {first: self.dense, "after the cut": self.after_cut, "final": self.final}
        columns = {heading: metrics for heading, metrics in columns.items() if metrics}
        if not columns:
            return []
        rows = [
            [name, *(score(metrics[name]) if name in metrics else "-" for metrics in columns.values())]
            for name in self._names()[:_MOST_ROWS]
        ]
        return [[f"On {self.samples:,} validation samples", *columns], *rows]

    def _names(self) -> list[str]:
        """The monitored ones first, and losses last."""
        names = {**self.dense, **self.after_cut, **self.final}
        return sorted(names, key=lambda name: (name not in self.modes, "loss" in name.lower()))

    def notes(self) -> list[str]:
        notes = []
        if not self.after_cut and self.agreement is not None:
            notes.append(
                f"The cut's agreement is {self.agreement:.1%}: the share of held-out predictions that it left."
            )
        elif not (self.after_cut or self.final) and self.moved is not None:
            notes.append(f"The cut moved the outputs by {self.moved:.1%} of their spread.")
        if not self.rows():
            notes.append(
                "To see the cost in your own metric, log it in validation_step and give the fit a validation set."
            )
        kept = f"The best checkpoint is the model straight after the cut: {self.best}."
        if name := self._harmed():
            change = f"from {score(self.after_cut[name])} to {score(self.final[name])}"
            if not self.best:
                kept = f"ModelCheckpoint(monitor={name!r}, mode={self._mode(name)!r}) keeps the best model."
            notes.append(f"Fine-tuning made {name} worse, {change}: lower the learning rate. {kept}")
        elif self.best:
            notes.append(kept)
        return notes

    def _mode(self, name: str) -> str | None:
        words = name.lower().replace("_", " ")
        by_name = "min" if _LOWER_IS_BETTER.search(words) else "max" if _HIGHER_IS_BETTER.search(words) else None
        return self.modes.get(name, by_name)

    def _harmed(self) -> str | None:
        """The main metric, if it is worse at the end than it was straight after the cut."""
        name = next((n for n in self._names() if n in self.after_cut and n in self.final and self._mode(n)), None)
        if name is None:
            return None
        gain = (self.final[name] - self.after_cut[name]) * (1 if self._mode(name) == "max" else -1)
        return None if gain >= -_NOISE * abs(self.after_cut[name]) else name
