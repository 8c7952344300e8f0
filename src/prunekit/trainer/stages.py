"""Putting the best stage of a `max_drop` run back into the Trainer and its checkpoints, as the run ends."""

from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.checkpoint import load_state
from prunekit.checkpoint.plan import Plan
from prunekit.pruning.auto.stages import ValidatedModel
from prunekit.surgery.optimizers import replace_parameters
from prunekit.trainer.compat import link_checkpoint
from prunekit.trainer.copies.pairs import renewing_references
from prunekit.trainer.distributed import outside_ddp
from prunekit.trainer.other_callbacks import averaged_copies, model_checkpoints, unused_path


def restore_stage(trainer: pl.Trainer, stage: ValidatedModel) -> None:
    """The optimizers get the new parameters, and start them without momentum. Call it on every rank."""
    module = trainer.lightning_module
    before = dict(module.named_parameters())
    with outside_ddp(trainer), renewing_references(trainer):
        for model in (module, *averaged_copies(trainer)):
            load_state(model, stage.weights, Plan.from_dict(stage.plan), source="An earlier stage")
    replaced: Any = {before[key]: new for key, new in module.named_parameters() if new is not before[key]}
    for optimizer in trainer.optimizers:
        for old in replaced:
            optimizer.state.pop(old, None)
        replace_parameters(optimizer, replaced, {})
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in stage.metrics.items()})


def save_as_best(trainer: Any, stage: ValidatedModel) -> None:
    """Make today's module, which is that of `stage`, the best checkpoint of each ModelCheckpoint."""
    for saver in model_checkpoints(trainer):
        path, replaced = _final_path(trainer, saver), saver.best_model_path
        saver.best_model_path = path
        if saver.monitor in stage.metrics:
            saver.best_model_score = saver.kth_value = torch.tensor(stage.metrics[saver.monitor])
            saver.best_k_models, saver.kth_best_model_path = {path: saver.best_model_score}, path
        trainer.save_checkpoint(path, weights_only=saver.save_weights_only)
        if trainer.should_stop:
            continue  # the run may be resumed from its own checkpoints, which must then stay as they are
        if saver.last_model_path and saver.save_last == "link":
            link_checkpoint(trainer, saver, path, saver.last_model_path)
        elif saver.last_model_path:
            trainer.save_checkpoint(saver.last_model_path, weights_only=saver.save_weights_only)
        if saver.save_top_k == 1 and replaced not in ("", path, trainer.ckpt_path):
            trainer.strategy.remove_checkpoint(replaced)


def _final_path(trainer: Any, saver: Any) -> str:
    """The saver's own file if the user has fixed its name, or else a new one: a name with an epoch would mislead."""
    has_fixed_name = saver.filename and "{" not in saver.filename and saver.save_top_k == 1
    if has_fixed_name and saver.best_model_path and not trainer.should_stop:
        return str(saver.best_model_path)
    return unused_path(trainer, saver.dirpath, f"within-max-drop{saver.FILE_EXTENSION}")
