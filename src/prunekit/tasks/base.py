"""What the ready tasks share: their options, their first weights, their optimizer and their checkpoints."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch
from torch import nn

from prunekit.checkpoint import load_pruned, read_checkpoint, store_plan, stored_plan
from prunekit.checkpoint.resizing import resize_to_match
from prunekit.data.base import HyperparametersMixin, ReadyDataModule
from prunekit.data.catalog import first_few
from prunekit.errors import CheckpointError, ConfigError, TrainingError
from prunekit.tasks.networks import freeze, freeze_batch_norm, without_first_weights
from prunekit.tasks.optimization import OptimizerName, ScheduleName, make_optimizer, make_schedule
from prunekit.tasks.packages import EitherLightningModule, attached_trainer
from prunekit.utils.options import as_patterns, check_choice
from prunekit.utils.torch_compat import CLI_INSTANTIATOR

TASK_ENTRY = "prunekit_task"
# Where training started. These stay out of the saved hyperparameters, so that a finished checkpoint loads alone.
STARTING_POINTS = ("weights", "backbone_weights", "checkpoint")
_LOADED_BY_LIGHTNING: Any = object()  # as `weights`: they follow in `load_from_checkpoint`


class ReadyTask(HyperparametersMixin, EitherLightningModule):
    """A network, `self.net`, built by name.

    Args:
        model: The network's name.
        num_classes: Without the background. The command line takes it from the data.
        model_args: Keyword arguments for the network's builder.
        weights: First weights for the whole network: a file, a Hugging Face repository (`timm/resnet18.a1_in1k`)
            or a torchvision weights name (`DEFAULT`, `IMAGENET1K_V2`).
        backbone_weights: The same for the backbone alone, from a classifier's weights.
        checkpoint: A dense or pruned checkpoint whose weights a new run starts from. It replaces the two above.
        frozen_batch_norm: Replace BatchNorm with torchvision's `FrozenBatchNorm2d`.
        frozen: Globs on module paths (`net.backbone.body.layer1`) whose parameters do not train.
        optimizer: AdamW, or SGD with momentum.
        lr: The peak learning rate.
        weight_decay: For every parameter.
        momentum: SGD's momentum, or AdamW's first beta.
        schedule: How the learning rate moves, step by step, over the whole run.
        warmup_steps: Steps of rising learning rate. With 0, `one_cycle` rises for 30% of the run.
        milestones: For `step`: the shares of the run at which the learning rate falls tenfold.
    """

    def __init__(
        self,
        model: str,
        num_classes: int | None = None,
        *,
        model_args: dict[str, Any] | None = None,
        weights: str | None = None,
        backbone_weights: str | None = None,
        checkpoint: str | None = None,
        frozen_batch_norm: bool = False,
        frozen: Sequence[str] = (),
        optimizer: OptimizerName = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 1e-4,
        momentum: float = 0.9,
        schedule: ScheduleName = "one_cycle",
        warmup_steps: int = 0,
        milestones: Sequence[float] = (2 / 3, 11 / 12),
    ) -> None:
        super().__init__()
        if checkpoint or weights is _LOADED_BY_LIGHTNING:
            model_args = without_first_weights(model_args or {})
        if weights is _LOADED_BY_LIGHTNING:
            weights = backbone_weights = checkpoint = None
        if num_classes is None or num_classes < 1:
            raise ConfigError(f"num_classes must be at least 1, not {num_classes}. Pass datamodule.num_classes.")
        check_choice("optimizer", optimizer, get_args(OptimizerName))
        check_choice("schedule", schedule, get_args(ScheduleName))
        if lr <= 0 or weight_decay < 0 or warmup_steps < 0 or not 0 <= momentum < 1:
            raise ConfigError("lr must be positive, weight_decay and warmup_steps at least 0, and momentum in [0, 1).")
        if not all(0 < share < 1 for share in milestones):
            raise ConfigError(f"milestones are shares of the run, between 0 and 1, not {list(milestones)}.")
        if weights and backbone_weights:
            raise ConfigError("Give weights or backbone_weights, not both.")
        self.remember(
            model=model,
            num_classes=num_classes,
            model_args=dict(model_args or {}),
            frozen_batch_norm=frozen_batch_norm,
            frozen=list(as_patterns("frozen", frozen)),
            optimizer=optimizer,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            schedule=schedule,
            warmup_steps=warmup_steps,
            milestones=list(milestones),
        )
        self.classes: list[str] | None = None
        self.net = self.build(num_classes)
        if weights and not checkpoint:
            self.load_weights(os.fspath(weights))
        if backbone_weights and not checkpoint:
            self.load_backbone(os.fspath(backbone_weights))
        if frozen_batch_norm:
            freeze_batch_norm(self.net)
        if checkpoint:
            self.adopt(read_checkpoint(checkpoint), os.fspath(checkpoint))
            load_pruned(self, checkpoint)
        freeze(self, frozen)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Lightning's, except that the file's options can name no parser to read them, and no weights to fetch."""
        if cls.__module__.startswith("prunekit."):  # A user's subclass has arguments of its own.
            kwargs.update({CLI_INSTANTIATOR: None, "weights": _LOADED_BY_LIGHTNING})
            weights_only = weights_only is not False  # Lightning's default unpickles a file from the web.
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs)

    def build(self, num_classes: int) -> nn.Module:
        raise NotImplementedError

    def load_weights(self, source: str) -> None:
        raise NotImplementedError

    def load_backbone(self, source: str) -> None:
        raise NotImplementedError

    def class_keys(self) -> list[str]:
        """The network's tensors whose shape depends on the number of classes."""
        with torch.random.fork_rng(devices=[]):
            other = self.build(self.hparams["num_classes"] + 1).state_dict()
        return [key for key, value in self.net.state_dict().items() if value.shape != other[key].shape]

    def adopt(self, checkpoint: Mapping[str, Any], source: str) -> None:
        """Take a checkpoint's class names, unless it is another network's. A smaller head can pass for a pruned one."""
        if TASK_ENTRY not in checkpoint:
            return
        saved, entry = checkpoint.get("hyper_parameters", {}), checkpoint[TASK_ENTRY]
        classes = (entry.get("classes") or []) if isinstance(entry, Mapping) else None
        if not (isinstance(saved, Mapping) and isinstance(classes, list) and all(isinstance(c, str) for c in classes)):
            raise CheckpointError(f"{source} is damaged: its options or its class names cannot be read.")
        for option in ("model", "num_classes"):
            if saved.get(option, self.hparams[option]) != self.hparams[option]:
                raise CheckpointError(
                    f"{source} was trained with {option}={saved[option]}, not {self.hparams[option]}. Correct that "
                    "option, or, to learn other classes from a dense checkpoint, pass it as weights."
                )
        self.classes = classes or self.classes

    def configure_optimizers(self) -> Any:
        optimizer = make_optimizer([p for p in self.parameters() if p.requires_grad], self.hparams)
        steps = self.trainer.estimated_stepping_batches
        if not 0 <= steps < float("inf"):
            if self.hparams["schedule"] != "constant":
                raise ConfigError("This schedule needs the run's length: set the Trainer's max_epochs or max_steps.")
            steps = 0
        schedule = make_schedule(optimizer, self.hparams, int(steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def setup(self, stage: str) -> None:
        self._give_classes_to_data()

    def on_fit_start(self) -> None:
        self._take_classes_from_data()

    def on_train_epoch_end(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise TrainingError(f"The weights became NaN or infinite in epoch {self.current_epoch}. Lower lr.")

    def on_validation_start(self) -> None:
        self._take_classes_from_data()

    def on_test_start(self) -> None:
        self._take_classes_from_data()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        source = str(getattr(attached_trainer(self), "ckpt_path", None) or "The checkpoint")
        self.adopt(checkpoint, source)
        resize_to_match(self, checkpoint["state_dict"], stored_plan(checkpoint, source), source=source)
        self._give_classes_to_data()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = getattr(attached_trainer(self), "datamodule", None)
        checkpoint[TASK_ENTRY] = {
            "model": _class_path(self),
            "data": None if data is None else _class_path(data),
            "classes": self.classes,
        }
        store_plan(checkpoint, self)

    def _give_classes_to_data(self) -> None:
        """Trained weights fix the labels' order, so the data follows them."""
        data = getattr(attached_trainer(self), "datamodule", None)
        if self.classes and isinstance(data, ReadyDataModule):
            data.use_classes(self.classes)

    def _take_classes_from_data(self) -> None:
        """Not in `setup`: a checkpoint, which is loaded after it, may know more classes than the data has."""
        data = getattr(attached_trainer(self), "datamodule", None)
        if self.classes or not isinstance(data, ReadyDataModule):
            return
        data.match_class_count(self.hparams["num_classes"])
        if data.num_classes != self.hparams["num_classes"]:
            raise ConfigError(
                f"The model has num_classes={self.hparams['num_classes']}, but {data.hparams['root']} has "
                f"{data.num_classes} classes ({first_few(data.classes)}). Correct it; the background is not counted."
            )
        self.classes = data.classes


def _class_path(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__qualname__}"
