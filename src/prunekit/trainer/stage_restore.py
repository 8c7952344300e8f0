"""Putting an earlier, wider model back into a Trainer at the end of its run."""

import itertools
from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.resizing import load_tensors
from prunekit.pruning.auto.stages import ValidatedModel
from prunekit.surgery.optimizers import replace_parameters
from prunekit.trainer.compat import is_lightning
from prunekit.trainer.distributed import outside_ddp
from prunekit.trainer.other_callbacks import averaged_copies
from prunekit.utils.files import join


def restore_stage(trainer: pl.Trainer, stage: ValidatedModel) -> None:
    """The optimizers get the new parameters, and start them without momentum. Call it on every rank."""
    module = trainer.lightning_module
    before = dict(module.named_parameters())
    with outside_ddp(trainer):
        for model in (module, *averaged_copies(trainer)):
            load_tensors(model, stage.weights, Plan.from_dict(stage.plan))
    replaced: Any = {before[key]: new for key, new in module.named_parameters() if new is not before[key]}
    for optimizer in trainer.optimizers:
        for old in replaced:
            optimizer.state.pop(old, None)
        replace_parameters(optimizer, replaced, {})
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in stage.metrics.items()})


def save_as_best(trainer: Any, stage: ValidatedModel) -> None:
    """Make today's module, which is that of `stage`, the best checkpoint of each ModelCheckpoint."""
    for saver in trainer.checkpoint_callbacks:
        if not is_lightning(saver, "ModelCheckpoint") or not saver.save_top_k:
            continue
        path, replaced = _final_path(trainer, saver), saver.best_model_path
        saver.best_model_path = path
        if saver.monitor in stage.metrics:
            saver.best_model_score = saver.kth_value = torch.tensor(stage.metrics[saver.monitor])
            saver.best_k_models, saver.kth_best_model_path = {path: saver.best_model_score}, path
        trainer.save_checkpoint(path, weights_only=saver.save_weights_only)
        if trainer.should_stop:
            continue  # the run may be resumed from its own checkpoints, which must then stay as they are
        if saver.last_model_path:
            trainer.strategy.remove_checkpoint(saver.last_model_path)  # which may be a link
            trainer.save_checkpoint(saver.last_model_path, weights_only=saver.save_weights_only)
        if saver.save_top_k == 1 and replaced not in ("", path, trainer.ckpt_path):
            trainer.strategy.remove_checkpoint(replaced)


def _final_path(trainer: Any, saver: Any) -> str:
    """The saver's own file if the user has fixed its name, or else a new one: a name with an epoch would mislead."""
    has_fixed_name = saver.filename and "{" not in saver.filename and saver.save_top_k == 1
    if has_fixed_name and saver.best_model_path and not trainer.should_stop:
        return str(saver.best_model_path)
    names = (f"within-max-drop{f'-v{version}' * bool(version)}{saver.FILE_EXTENSION}" for version in itertools.count())
    return next(path for name in names if not saver.file_exists(path := join(saver.dirpath, name), trainer))
