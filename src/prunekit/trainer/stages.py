"""Putting the best stage of a `max_drop` run back into the Trainer and its checkpoints, as the run ends."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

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
    after = dict(module.named_parameters())
    replaced: Any = {before[key]: new for key, new in after.items() if new is not before.get(key, new)}
    for optimizer in trainer.optimizers:
        for old in replaced:
            optimizer.state.pop(old, None)
        replace_parameters(optimizer, replaced, {})
    _adopt(trainer.optimizers, after, before.keys())
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in stage.metrics.items()})


def _adopt(optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor], known: Collection[str]) -> None:
    """Each parameter of a module that has come back goes in behind the last of its kind, matrix or vector."""
    groups = {
        id(each): group for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]
    }
    of_kind: dict[bool, Any] = {}
    last: dict[int, int] = {}  # by group, since a resumed run finds each parameter's state by its position
    for key, parameter in parameters.items():
        is_matrix, group = parameter.ndim > 1, groups.get(id(parameter))
        if group is None and key not in known and parameter.requires_grad and of_kind:
            group = of_kind.get(is_matrix) or of_kind[not is_matrix]
            group["params"].insert(last[id(group)] + 1, parameter)
            group.get("param_names", []).insert(last[id(group)] + 1, key)
        if group is not None:
            of_kind[is_matrix], last[id(group)] = group, list(map(id, group["params"])).index(id(parameter))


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
