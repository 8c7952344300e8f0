"""Gathering a pruning run's verdict: the model's scores before the first cut, after the last, and at the end."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import pytorch_lightning as pl

from prunekit.errors import PrunekitError, warn
from prunekit.pruning.pruner import Pruner
from prunekit.report import compare
from prunekit.report.history import scalar_metrics
from prunekit.report.verdict import Verdict
from prunekit.surgery.edits import edits_of
from prunekit.trainer.measuring.validation import Evaluation, Scores, validate_dry
from prunekit.trainer.other_callbacks import compete_for_best, model_checkpoints, monitored
from prunekit.trainer.tracking.tracker import ModelTracker
from prunekit.utils.failures import raise_machine_failure


class Scoreboard:
    """Takes the fit's own validations where they fall right, and runs dry ones elsewhere. Call it on every rank.

    Args:
        keeps_weights: Whether scores come with the weights that were validated.

    Attributes:
        has_dense, has_cut: Whether the dense model, and the one after the last cut, have had their turn.
    """

    def __init__(self, pruner: Pruner, state: Mapping[str, Any] = {}, *, keeps_weights: bool = False) -> None:
        self.pruner, self.keeps_weights = pruner, keeps_weights
        self.verdict = Verdict(**state.get("verdict", {}))
        self.has_dense = state.get("has_dense", bool(pruner.history))
        self.has_cut = state.get("has_cut", pruner.done)
        self._first_share: float = state.get("first_share", 1.0)  # of the first dense model's FLOPs, as traced
        self._evaluation: Evaluation | None = None
        self._latest: tuple[int, Scores] | None = None  # with the number of cuts by then
        self._has_failed = False

    def start_validation(self, trainer: pl.Trainer) -> None:
        self._evaluation = Evaluation(trainer, keeps_weights=self.keeps_weights)

    def validation_batch(self, batch: Any) -> None:
        if self._evaluation:
            self._evaluation.before_batch(batch)

    def end_validation(self) -> Scores | None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            return None
        scores = evaluation.scores()
        self._latest = len(self.pruner.history), scores
        if self.pruner.history:
            self._note("final", scores)
        return scores

    def scores(self, trainer: pl.Trainer, tracker: ModelTracker) -> Scores | None:
        """The scores of today's model. None if it cannot be validated now."""
        cuts = len(self.pruner.history)
        if self._latest and (self._latest[0], self._latest[1].step) == (cuts, trainer.global_step):
            return self._latest[1]
        if self._has_failed:
            return None
        try:
            scores = validate_dry(trainer, tracker, keeps_weights=self.keeps_weights)
        except PrunekitError:
            raise
        except Exception as error:
            raise_machine_failure(error)
            # After a cut, validation may swap in an average that follows only at its next update.
            if not cuts:
                self._has_failed = True
                warn(f"The model cannot be validated before it trains ({error!r}), so it is not scored.")
            return None
        self._latest = (cuts, scores) if scores else None
        return scores

    def _note(self, column: str, scores: Scores | None) -> None:
        if scores and (metrics := scalar_metrics(scores.metrics, next(iter(self.verdict.modes), None))):
            setattr(self.verdict, column, metrics)
            self.verdict.samples = scores.samples

    def score_dense(self, trainer: pl.Trainer, tracker: ModelTracker) -> Scores | None:
        self.has_dense, self.verdict.modes = True, monitored(trainer)
        scores = self.scores(trainer, tracker)
        self._note("dense", scores)
        return scores

    def before_first_cut(self) -> None:
        analysis = replace(self.pruner.analysis)
        given = analysis.costs["flops"](analysis.full_counts())
        analysis.count_earlier_cuts(self.pruner.model)
        self._first_share = given / (analysis.costs["flops"](analysis.full_counts()) or 1)
        if edits_of(self.pruner.model) and analysis.program:  # the trace has not seen what those have cut
            self._first_share = compare(self.pruner.model, analysis.program).kept()

    def score_cut(self, trainer: pl.Trainer, tracker: ModelTracker) -> None:
        """Fine-tuning may do harm, so the model as it was cut competes for the best checkpoint."""
        self.has_cut = True
        self.update()
        was_validated = self._latest is not None and self._latest[0] == len(self.pruner.history)
        scores = self.scores(trainer, tracker)
        self._note("after_cut", scores)
        if scores and not was_validated:
            compete_for_best(trainer, scores.metrics)

    def update(self) -> None:
        """Bring the verdict's costs up to date."""
        pruner, verdict, analysis = self.pruner, self.verdict, self.pruner.analysis
        verdict.resource, verdict.kept = pruner.budget.noun, float(pruner.share())
        verdict.params = [round(analysis.costs["params"](analysis.full_counts())), round(analysis.cost("params"))]
        verdict.cuts = analysis.describe_cuts()
        verdict.counted_on = "" if pruner.budget.resource == "params" else analysis.describe_input()
        if 0 < self._first_share < 1:
            verdict.first_flops_kept = float(self._first_share * analysis.share("flops"))

    def conclude(self, trainer: pl.Trainer, final: Scores | None) -> Verdict:
        self.update()
        self.verdict.final, self.verdict.modes = {}, monitored(trainer)
        self._note("final", final)
        best = [saver for saver in model_checkpoints(trainer) if _holds(saver, self.verdict.after_cut)]
        self.verdict.best = os.path.basename(best[0].best_model_path) if best else None
        return self.verdict

    def state_dict(self) -> dict[str, Any]:
        progress = {"has_dense": self.has_dense, "has_cut": self.has_cut}
        return {"verdict": asdict(self.verdict), "first_share": float(self._first_share), **progress}


def _holds(saver: Any, metrics: Mapping[str, float]) -> bool:
    """Whether a ModelCheckpoint's best model has these scores. A later one that only equals it does not replace it."""
    if saver.monitor not in metrics or saver.best_model_score is None:
        return False
    return math.isclose(float(saver.best_model_score), metrics[saver.monitor], rel_tol=1e-6)
