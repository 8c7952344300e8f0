"""Pruning in stages, for as long as a validation metric stays near the dense model's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunekit.checkpoint.plan import Plan
from prunekit.errors import ConfigError
from prunekit.pruning.auto.pruner import AutoPruner
from prunekit.pruning.risky_groups import release_held_groups
from prunekit.utils.options import check_choice

# The share of what is left that a stage keeps. A milder cut is not worth a stage, and a harder one seldom recovers.
_MILDEST, _HARDEST = 0.85, 0.5


@dataclass
class ValidatedModel:
    """A model that was validated. All of it is plain data, on the CPU."""

    step: int
    share: float
    metrics: dict[str, float]
    alive: Tensor | None  # None for the model as it was before it had been traced
    plan: dict[str, Any]
    weights: dict[str, Tensor]
    levels: list[int] = field(default_factory=list)


class StagedPruner(AutoPruner):
    """Cuts again after each validation at which the metric is within `max_drop`, and else lets the model recover.

    Attributes:
        dense_score: The metric before any cut.
        has_recovered: Whether the last validation since the last cut was within `max_drop`.
        best: The smallest model that was within `max_drop`, and the best of that size.
        validations_left: How many follow the next step; None if that is not known. What drives the pruner sets it.
    """

    def __init__(self, *, monitor: str, mode: str, max_drop: float, keep: float | None = None, **options: Any) -> None:
        check_choice("mode", mode, ("min", "max"))
        if isinstance(max_drop, bool) or not isinstance(max_drop, Real) or not max_drop >= 0:
            raise ConfigError(f"max_drop={max_drop!r} must be a number of at least 0, in the units of {monitor!r}.")
        self.monitor: str = monitor
        self.mode: str = mode
        self.max_drop: float = float(max_drop)
        self.validations_left: int | None = None
        super().__init__(keep=0.1 if keep is None else keep, **options)
        self._furthest: float = self.budget.keep

    def reset(self) -> None:
        super().reset()
        self.dense_score: float | None = None
        self.best: ValidatedModel | None = None
        self.has_recovered = True

    def prepare(self) -> None:
        """`keep` is only the furthest that it may go, so a model that cannot go as far is no error."""
        self.budget = replace(self.budget, keep=self._furthest)
        self._find_sites()
        release_held_groups(self.analysis.groups)
        if self._furthest < (smallest := self.budget.smallest(self.analysis)) < 1:
            self.budget = replace(self.budget, keep=smallest)
        super().prepare()

    def is_due(self, step: int) -> bool:
        # A cut that no validation follows could never be accepted.
        return self.has_recovered and super().is_due(step) and (self.validations_left != 0 or self.run.is_trial)

    def target(self) -> float:
        share, keep = self.share(), self.budget.keep
        even = (keep / share) ** (1 / self.validations_left) if self.validations_left else _MILDEST
        # Few validations may be left because the last stage was slow to recover, and a harder one would then fail.
        shares = [1.0, *(kept for _, kept in self.history)]
        last = shares[-1] / shares[-2] if self.history else 0
        return max(keep, share * float(np.clip(max(even, last), _HARDEST, _MILDEST)))

    def after_event(self, step: int) -> None:
        super().after_event(step)
        self.has_recovered = False

    def drop(self, score: float) -> float:
        """How much worse than the dense model's this score is."""
        assert self.dense_score is not None
        return self.dense_score - score if self.mode == "max" else score - self.dense_score

    def validated(self, step: int, metrics: Mapping[str, float], weights: dict[str, Tensor], plan: Plan) -> None:
        """Take the result of a validation of today's model. The first is the dense model's."""
        score = metrics[self.monitor]
        if self.dense_score is None:
            if not math.isfinite(score):
                raise ConfigError(f"The dense model's {self.monitor!r} is {score}. Monitor a metric that is finite.")
            self._check_limit(score)
            self.dense_score = score
        # The allowance is for float32, in which 0.9 - 0.89 is over 0.01.
        self.has_recovered = self.drop(score) <= self.max_drop + 1e-6 * abs(self.dense_score)
        best = self.best
        if self.has_recovered and (
            best is None or self.share() < best.share or self.drop(score) <= self.drop(best.metrics[self.monitor])
        ):
            alive = torch.tensor(self.analysis.alive) if self.history else None
            levels = self.analysis.levels.tolist() if self.history else []
            self.best = ValidatedModel(step, self.share(), dict(metrics), alive, plan.to_dict(), weights, levels)

    def _check_limit(self, dense: float) -> None:
        is_rate = self.mode == "min" and re.search(r"err|\b[wc]er\b", self.monitor.lower().replace("_", " "))
        if (self.mode == "max" and 0 <= dense <= self.max_drop > 0) or (is_rate and dense <= 1 <= self.max_drop):
            hint = (
                f" For {self.max_drop:g} in a hundred, write {self.max_drop / 100:g}."
                if dense <= 1 <= self.max_drop
                else ""
            )
            raise ConfigError(
                f"max_drop={self.max_drop:g} would allow any model, since the dense one's {self.monitor!r} is "
                f"{dense:g}. It is in the metric's own units.{hint}"
            )

    def after_restore(self, step: int) -> None:
        """Call it once the model is `best` again."""
        assert self.best is not None
        if self.analysis is not None and self.best.share != self.share():
            analysis, best = self.analysis, self.best
            alive = analysis.graph.all_alive() if best.alive is None else best.alive.numpy().copy()
            # For as long as no site is cut, their list can still change.
            levels = np.array(best.levels, int) if any(best.levels) else np.zeros_like(analysis.levels)
            analysis.set_state(alive, levels)
            self.history.append((step, self.share()))
            self.driver.is_done = self.is_met()
        self.has_recovered = True

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        stages = {"dense_score": self.dense_score, "has_recovered": self.has_recovered, "monitor": self.monitor}
        return state and {**state, "stages": {**stages, "best": self.best and dict(vars(self.best))}}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        if stages := state.get("stages"):
            if stages["monitor"] != self.monitor:
                raise ConfigError(
                    f"The checkpoint's run monitored {stages['monitor']!r}. Resume with the same monitor."
                )
            self.dense_score, self.has_recovered = stages["dense_score"], stages["has_recovered"]
            self.best = stages["best"] and ValidatedModel(**stages["best"])
