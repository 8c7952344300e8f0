"""What prunekit's callbacks share: both Lightning packages, refusals, and clean-up."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from prunekit.errors import UnsupportedError
from prunekit.report.verdict import Verdict
from prunekit.surgery.cut import Cut
from prunekit.trainer.compat import is_lightning
from prunekit.trainer.measuring.validation import Scores
from prunekit.utils.libraries import has_lightning_package

if TYPE_CHECKING or not has_lightning_package():
    _LightningCallback = pl.Callback
else:
    import lightning.pytorch

    class _LightningCallback(pl.Callback, lightning.pytorch.Callback):
        """Each package's Trainer and CLI accept only their own Callback class."""


_SHARDED = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


class PrunekitCallback(_LightningCallback):
    """Base of prunekit's callbacks. Whatever is pushed on `_cleanup` is undone when the run ends, or fails."""

    _undo: ExitStack | None = None

    @property
    def _cleanup(self) -> ExitStack:
        if self._undo is None:
            self._undo = ExitStack()
        return self._undo

    def tapped_modules(self) -> list[str]:
        """The paths of those that must go on running, on as many positions."""
        return []

    def before_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Called on every rank as a pruner is about to shrink the module."""

    def on_scored(self, trainer: pl.Trainer, pl_module: pl.LightningModule, scores: Scores) -> None:
        """Called on every rank with the scores of a pruner's first model, and of its last."""

    def on_verdict(self, trainer: pl.Trainer, pl_module: pl.LightningModule, verdict: Verdict | None) -> None:
        """Called on every rank once a pruner's run has its final model. There is no verdict if no step was traced."""

    def on_cut(self, trainer: pl.Trainer, pl_module: pl.LightningModule, cut: Cut) -> None:
        """Called on every rank after a pruner has shrunk the module, between two optimizer steps."""

    def on_restore(self, trainer: pl.Trainer, pl_module: pl.LightningModule, step: int) -> None:
        """Called on every rank after a pruner has put back the wider model that was validated at `step`."""

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._release()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def _refuse_sharding(self, trainer: pl.Trainer) -> None:
        if is_lightning(trainer.strategy, *_SHARDED):
            raise UnsupportedError(
                f"{type(self).__name__} cannot run under {type(trainer.strategy).__name__}, which shards or wraps the "
                "weights before they can be resized or copied. Use one device, strategy='ddp' or 'ddp_spawn'. For a "
                "model too large for that, prune it in one process, shrink it with `load_pruned` where it is built, "
                "and fine-tune it sharded without this callback. docs/training.md has an example."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_undo"}
