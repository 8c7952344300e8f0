"""Letting a Trainer load and save pruned checkpoints."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pytorch_lightning as pl
from torch import nn

from prunekit.callbacks.base import PrunekitCallback
from prunekit.checkpoint import read_checkpoint, store_plan, stored_plan
from prunekit.checkpoint.keys import may_be_absent
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.resizing import resize_to_match, resizing_on_load, stored_edits
from prunekit.errors import CheckpointError
from prunekit.surgery.edits import REMOVED, edits_in, edits_of, removed_paths, trying_edits, with_removed_modules
from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.copies.pairs import held_by_user
from prunekit.trainer.copies.shadows import Shadows
from prunekit.trainer.distributed import return_pruned_model_to_parent
from prunekit.trainer.other_callbacks import averaged_copies, callbacks_of, update_finetuning_state
from prunekit.utils.failures import raise_machine_failure, suppress_model_errors
from prunekit.utils.files import PathLike, is_file
from prunekit.utils.hooks import WrappedMethod, wrap_method
from prunekit.utils.names import listing, without_compile_wrapper


class RestorePrunedCallback(PrunekitCallback):
    """Lets `fit`, `validate`, `test` and `predict` take a pruned `ckpt_path`. The pruning callbacks do this too.

    It also writes the plan into every checkpoint, so that a fine-tuned model still knows what it kept.

    >>> trainer = pl.Trainer(callbacks=[RestorePrunedCallback()], logger=False)

    Attributes:
        plan: What the module has kept so far.
    """

    def __init__(self) -> None:
        self.plan = Plan()
        self._refitted: set[str] = set()  # the keys of the tensors that a pruner has given new values
        self._inherited: set[str] = set()  # and of those that an earlier run's pruner may have

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._refuse_sharding(trainer)
        self.plan = Plan.of(pl_module, self.plan.input_shapes)
        pruned_parts = {key.partition(".")[0] for key in (*self.plan.kept, *self.plan.edits)}
        if not (pruned_parts and self._refitted):
            keys = nn.Module.state_dict(pl_module)  # the module's own method may leave some out
            self._inherited = {key for key in keys if key.partition(".")[0] in pruned_parts}
        if not isinstance(vars(trainer.strategy).get("save_checkpoint"), WrappedMethod):
            wrap_method(trainer.strategy, "save_checkpoint", functools.partial(_save_completed, trainer))
        # A callback's own load hook comes after the weights, and its save hook is skipped for weights-only files.
        for name, around in (("on_load_checkpoint", self._before_weights), ("on_save_checkpoint", self._with_plan)):
            self._cleanup.callback(wrap_method(pl_module, name, functools.partial(around, trainer, pl_module)))
        self._cleanup.callback(wrap_method(trainer.strategy, "load_checkpoint", _explain_damage))
        if stage == "fit":
            return_pruned_model_to_parent(trainer, self)

    def _before_weights(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, users_hook: Callable[..., Any], checkpoint: Any
    ) -> None:
        source = str(trainer.ckpt_path or "The checkpoint")
        plan, weights = stored_plan(checkpoint, source), checkpoint.get("state_dict", {})
        with trying_edits(pl_module, stored_edits(pl_module, plan.edits if plan else edits_in(weights)), source):
            if plan:
                self._prepare_for_averages(trainer, pl_module, weights, plan, source)
            users_hook(checkpoint)
            self._resize(trainer, pl_module, checkpoint, source)
        self._inherited = set(weights) if plan else set()
        self._on_weights_replaced()
        if checkpoint.get("optimizer_states") and removed_paths(edits_of(pl_module)):
            saved = [_group_sizes(state["param_groups"]) for state in checkpoint["optimizer_states"]]
            around = functools.partial(_optimizers_as_saved, saved)
            self._cleanup.callback(wrap_method(trainer.strategy, "setup_optimizers", around))

    def _resize(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any, source: str) -> None:
        plan, weights = stored_plan(checkpoint, source), checkpoint["state_dict"]
        if pl_module.strict_loading and (strangers := sorted(weights.keys() ^ pl_module.state_dict().keys())):
            # Lightning would say so too, but only once the module has been resized and half overwritten.
            unknown = [key for key in strangers if not may_be_absent(key)]
            if unknown and plan is not None:
                raise CheckpointError(
                    f"{source} belongs to another architecture: only one of the two has {listing(unknown)}. "
                    "Build the module that was saved."
                )
        for model in (pl_module, *averaged_copies(trainer)):
            resize_to_match(model, weights, plan, source=source)
        self.plan = Plan.of(pl_module, plan.input_shapes if plan else None)

    def _prepare_for_averages(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, weights: dict[str, Any], plan: Plan, source: str
    ) -> None:
        """The user's hooks and callbacks may load a pruned average of their own into a dense copy."""
        loading = self._cleanup.enter_context(ExitStack())
        if weights.keys() == pl_module.state_dict().keys():  # or else the user's hook has yet to mend them
            resize_to_match(pl_module, weights, plan, source=source)
            shadows = Shadows(pl_module)
            shadows.watch(held_by_user(trainer, dict | list))
            loading.callback(shadows.close)
        loading.enter_context(resizing_on_load(plan))

        def once_loaded(setup: Callable[..., Any], *args: Any) -> None:
            loading.close()
            setup(*args)

        loading.callback(wrap_method(trainer.strategy, "setup", once_loaded))

    def _on_weights_replaced(self) -> None:
        """Called before this callback's own state, if the checkpoint has any, is loaded."""

    def _with_plan(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, users_hook: Callable[..., Any], checkpoint: Any
    ) -> None:
        self.on_save_checkpoint(trainer, pl_module, checkpoint)
        users_hook(checkpoint)
        self._add_refitted(pl_module, checkpoint)

    def _add_refitted(self, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        """A module may leave frozen layers out of its checkpoints, and could not rebuild those that were refitted."""
        weights, tensors = checkpoint.get("state_dict"), named_tensors(pl_module)
        if not isinstance(weights, dict):
            return
        has_own_keys = weights.keys() <= nn.Module.state_dict(pl_module).keys()
        needed = self._refitted | self._inherited if has_own_keys else self._refitted
        weights.update({key: tensors[key].tensor.detach() for key in sorted(needed & tensors.keys() - weights.keys())})
        if has_own_keys and not pl_module.strict_loading:  # only the plan says what the others have lost
            store_plan(checkpoint, pl_module, self.plan.input_shapes)

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        store_plan(checkpoint, pl_module, self.plan.input_shapes)
        update_finetuning_state(trainer, checkpoint)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if isinstance(exception, AttributeError) and exception.args:
            for path, module in pl_module.named_modules():
                if module is exception.obj and hasattr(module, REMOVED):
                    advice = f"Prune with exclude={[without_compile_wrapper(path)]}, or with cuts=('width',)."
                    exception.args = (f"{exception.args[0]}: pruning has removed '{path}'. {advice}",)


def _save_completed(trainer: pl.Trainer, save: Callable[..., Any], checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    """Stays with the Trainer, which may save when the run has ended and its hooks are off the module."""
    for callback in callbacks_of(trainer, RestorePrunedCallback):
        callback._add_refitted(trainer.lightning_module, checkpoint)
    return save(checkpoint, *args, **kwargs)


def _optimizers_as_saved(saved: list[list[int]], build: Callable[[pl.Trainer], None], trainer: pl.Trainer) -> None:
    """The first run may have built them before its modules were removed: by their names, or with a group for each."""
    with suppress_model_errors():
        build(trainer)
        if [_group_sizes(optimizer.param_groups) for optimizer in trainer.optimizers] == saved:
            return
    with with_removed_modules(trainer.lightning_module, lambda: trainer.optimizers):
        build(trainer)


def _group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _explain_damage(load: Callable[..., Any], path: PathLike, *args: Any, **kwargs: Any) -> Any:
    try:
        return load(path, *args, **kwargs)
    except Exception as error:
        raise_machine_failure(error)
        if is_file(path):
            # Raises an error that names the cause, where the file is at fault.
            read_checkpoint(path, weights_only=kwargs.get("weights_only") is not False)
        raise
