"""The LightningCLI behind fit, validate, test and predict, for either Lightning package."""

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from jsonargparse import Namespace

from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.pruning import PruningCallback
from prunekit.callbacks.restore import RestorePrunedCallback
from prunekit.checkpoint import load_pruned, read_checkpoint
from prunekit.commands import COMMANDS
from prunekit.commands.shared.arguments import prepare
from prunekit.commands.shared.classes import is_subclass
from prunekit.commands.shared.parser_errors import as_config_errors
from prunekit.commands.shared.stored_options import SYMBOLIC_PATHS
from prunekit.data.classification import IDXDataModule, ImageFolderDataModule
from prunekit.data.detection import DetectionDataModule
from prunekit.errors import CheckpointError, ConfigError
from prunekit.tasks import ClassificationTask, DetectionTask
from prunekit.tasks.base import STARTING_POINTS, ReadyTask
from prunekit.utils.files import write_text

if TYPE_CHECKING:
    from pytorch_lightning.cli import LightningCLI
else:
    LightningCLI = object  # `build_cli` supplies the right package's.

_UNFIT_IMAGES = re.compile(
    r"to have \d+ channels|size is too small|than actual input size|(Wrong image|Input) (height|width)"
)


class PrunekitCLI(LightningCLI):
    """Parses the arguments and builds `model`, `datamodule` and `trainer`; `run()` then does the command.

    For any other command than the Trainer's four, the Trainer has one device and none of the recipe's callbacks.
    """

    def __init__(self, command: str, argv: list[str], add_options: Callable[[Any], None] | None) -> None:
        self.command = command
        self._add_options = add_options
        super().__init__(
            args=argv,
            run=False,
            save_config_callback=None,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": f"prunekit {command}", "description": COMMANDS.get(command), "exit_on_error": False},
        )

    def add_arguments_to_parser(self, parser: Any) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A dense or pruned checkpoint; fit resumes from it.")
        parser.add_argument(
            "--weights_only", type=bool, default=True, help="With false, a checkpoint that you trust may hold objects."
        )
        if self._add_options:
            self._add_options(parser)

    def instantiate_classes(self) -> None:
        config, data = self.config, None
        is_ready = is_subclass(config.model.class_path, ReadyTask)
        if config.get("data"):
            data = self.parser.instantiate_classes(Namespace(data=config.data)).data
        if is_ready:
            self._complete_task(config.model, data)
        self.pruner_options = _pruner_options(config.trainer.callbacks)
        self.config = config.clone()
        self.config.data = None
        if self.command != "fit":
            self._simplify_trainer(self.config.trainer)
        if is_ready and self._checkpoint_file():
            # The checkpoint replaces them. A resumed run keeps its start, which its teacher and budget may refer to.
            options = self.config.model.init_args
            keep = self.command == "fit" and options.checkpoint and Path(options.checkpoint).is_file()
            options.update(Namespace({name: None for name in STARTING_POINTS if not (keep and name == "checkpoint")}))
        config.ckpt_path = None
        self._recipe = self.parser.dump(config, skip_none=False) if self.command == "fit" else ""
        super().instantiate_classes()
        self.datamodule = data

    def _complete_task(self, model: Namespace, data: Any) -> None:
        options = model.init_args
        if self.command in ("validate", "test", "predict") and not (
            self.config.ckpt_path or options.weights or options.checkpoint
        ):
            raise ConfigError(f"There are no trained weights to {self.command} with. Give --ckpt_path.")
        if data is None and self.command in ("fit", "validate", "test", "predict"):
            raise ConfigError(
                "No data is named. Add a data section to the recipe, or pass --data CLASS --data.root PATH."
            )
        if isinstance(data, DetectionDataModule | ImageFolderDataModule | IDXDataModule):
            has_boxes = isinstance(data, DetectionDataModule)
            if is_subclass(model.class_path, ClassificationTask if has_boxes else DetectionTask):
                other = "DetectionTask" if has_boxes else "ClassificationTask"
                raise ConfigError(
                    f"{type(data).__name__} feeds a {other}, not a {model.class_path}. Change one of them."
                )
        if options.num_classes is None:
            options.num_classes = getattr(data, "num_classes", None)

    def _simplify_trainer(self, trainer: Namespace) -> None:
        if not trainer.callbacks:
            trainer.enable_checkpointing = False
        if self.command in ("validate", "test"):
            return
        # One process sees every image once, and in order.
        devices = trainer.devices[:1] if isinstance(trainer.devices, list) else 1
        trainer.update(Namespace(devices=devices, num_nodes=1, strategy="auto", sync_batchnorm=False, logger=False))
        if self.command != "predict":
            trainer.update(Namespace(callbacks=None, enable_progress_bar=False, enable_checkpointing=False))

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Any]) -> pl.Trainer:
        given = config["callbacks"] if isinstance(config["callbacks"], list) else [config["callbacks"]]
        if self.config.ckpt_path and not any(isinstance(callback, RestorePrunedCallback) for callback in given):
            callbacks = [*callbacks, RestorePrunedCallback()]
        if self.config.ckpt_path == "last" and self.command != "fit":
            callbacks = [*callbacks, _NeedsLastCheckpoint()]
        if self._recipe and not config["fast_dev_run"]:
            callbacks = [*callbacks, _SaveRecipe(self._recipe)]
        return super()._instantiate_trainer(config, callbacks)

    def _checkpoint_file(self) -> str | None:
        path = self.config.ckpt_path
        return path if path and path not in SYMBOLIC_PATHS and "://" not in path else None

    def run(self) -> Any:
        """Call the Trainer's method of the command's name, and return its result."""
        path = self.config.ckpt_path
        if self._checkpoint_file() and self.config.weights_only:
            keys = set(read_checkpoint(path))
            if self.command == "fit" and "optimizer_states" not in keys:
                raise CheckpointError(
                    f"{path} holds weights alone, so no run can resume from it. To start a new run from it, pass it as "
                    "--model.checkpoint (ready tasks), or use the recipe finetune.py."
                )
            if "pytorch-lightning_version" not in keys:
                load_pruned(self.model, path)
                path = None
        method = getattr(self.trainer, self.command)
        try:
            return method(self.model, datamodule=self.datamodule, ckpt_path=path, weights_only=self.config.weights_only)
        except (RuntimeError, AssertionError) as error:
            if str(error).startswith("Early stopping conditioned on"):
                raise ConfigError(str(error)) from error
            if isinstance(self.model, ReadyTask) and not self.trainer.global_step and _UNFIT_IMAGES.search(str(error)):
                raise ConfigError(
                    f"The images do not fit {self.model.hparams['model']}: {str(error).rstrip('.!')}. "
                    "Change the channels or the size in model_args, or the data's image_size."
                ) from error
            if path and str(error).startswith("Error(s) in loading state_dict"):
                load_pruned(self.model, path)  # Its error names the cause.
            raise


def _pruner_options(callbacks: Any) -> dict[str, Any]:
    for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
        if isinstance(callback, Namespace) and is_subclass(callback.class_path, PruningCallback):
            return dict(vars(callback.get("init_args", Namespace())))
    return {}


class _NeedsLastCheckpoint(PrunekitCallback):
    """Where Lightning finds no last checkpoint it goes on, and would score the starting weights."""

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise CheckpointError(
                "--ckpt_path last finds no checkpoint. Give the file's path, or the recipe of a run whose "
                "ModelCheckpoint has a dirpath and save_last: true."
            )

    on_test_start = on_predict_start = on_validation_start


class _SaveRecipe(PrunekitCallback):
    """Writes the whole configuration beside the logs. Lightning's own cannot be sent to spawned ranks."""

    def __init__(self, text: str) -> None:
        self.text = text

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        folder = trainer.log_dir  # Every rank must ask: it is a broadcast.
        if trainer.is_global_zero and folder and "://" not in str(folder):
            target = Path(folder, "config.yaml")
            # Without a logger this is the working folder, where config.yaml may be the user's own recipe.
            write_text(target.with_name("config.last_run.yaml") if target.exists() else target, self.text)


def build_cli(command: str, argv: Sequence[str], add_options: Callable[[Any], None] | None = None) -> PrunekitCLI:
    """`add_options(parser)` adds a command's own options, which are then found in the result's `config`."""
    arguments = prepare(command, argv)
    base = import_module(f"{arguments.package}.cli").LightningCLI
    with as_config_errors():
        return type("PrunekitCLI", (PrunekitCLI, base), {})(command, arguments.argv, add_options)
