"""Putting an earlier, wider model back into a Trainer at the end of its run."""

from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.resizing import load_tensors
from prunekit.pruning.auto.stages import Stage
from prunekit.surgery.optimizers import replace_parameters
from prunekit.trainer.compat import is_lightning
from prunekit.trainer.distributed import outside_ddp
from prunekit.trainer.other_callbacks import averaged_copies
from prunekit.utils.files import join


def put_back(trainer: pl.Trainer, stage: Stage) -> None:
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


def save_as_best(trainer: Any, stage: Stage) -> None:
    """Make today's module, which is that of `stage`, the best checkpoint of each ModelCheckpoint."""
    for saver in trainer.checkpoint_callbacks:
        if not is_lightning(saver, "ModelCheckpoint") or not saver.save_top_k:
            continue
        path, outdone = join(saver.dirpath, f"within-max-drop{saver.FILE_EXTENSION}"), saver.best_model_path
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
        if saver.save_top_k == 1 and outdone not in ("", path, trainer.ckpt_path):
            trainer.strategy.remove_checkpoint(outdone)
