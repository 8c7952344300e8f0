"""The LightningCLI behind fit, validate, test and predict, for either Lightning package."""

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import yaml
from jsonargparse import Namespace

from prunekit.callbacks.base import PrunekitCallback
from prunekit.callbacks.pruning import PruningCallback
from prunekit.callbacks.restore import RestorePrunedCallback
from prunekit.checkpoint import load_pruned, read_checkpoint
from prunekit.commands import COMMANDS
from prunekit.commands.shared.arguments import Arguments, Setting, check_not_an_input
from prunekit.commands.shared.classes import (
    find_class,
    is_subclass,
    is_users_callback,
    options_parser,
    prepares_batches,
    ready_classes,
    search_working_folder,
)
from prunekit.commands.shared.parser_errors import as_config_errors
from prunekit.commands.shared.stored_options import SYMBOLIC_PATHS, Stored, is_safe_in_recipe, stored_sections
from prunekit.data.classification import IDXDataModule, ImageFolderDataModule
from prunekit.data.detection import DetectionDataModule
from prunekit.errors import CheckpointError, ConfigError
from prunekit.tasks import ClassificationTask, DetectionTask
from prunekit.tasks.base import STARTING_POINTS, ReadyTask
from prunekit.trainer.compat import add_configured_optimizers
from prunekit.utils.files import free_path, is_file, join, write_text

if TYPE_CHECKING:
    from pytorch_lightning.cli import LightningCLI
else:
    LightningCLI = object  # `build_cli` supplies the right package's.

_UNFIT_IMAGES = re.compile(
    r"to have \d+ channels|size is too small|than actual input size|(Wrong image|Input) (height|width)"
)


class PrunekitCLI(LightningCLI):
    """Parses the arguments and builds `model`, `datamodule` and `trainer`; `run()` then does the command.

    For any other command than the Trainer's four, the Trainer has one device. Of the recipe's callbacks it keeps the
    user's own that may change a batch on its way to the network, and for "sweep" all the user's own.
    """

    def __init__(
        self, command: str, arguments: Arguments, stored: dict[str, Stored], add_options: Callable[[Any], None] | None
    ) -> None:
        self.command, self.inputs = command, arguments.inputs()
        self._arguments, self._stored, self._add_options = arguments, stored, add_options
        self._extended: dict[str, set[str]] = {}
        super().__init__(
            args=[*(f"--{name}={section.class_path}" for name, section in stored.items()), *arguments.argv],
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

    def parse_arguments(self, parser: Any, args: Any) -> None:
        if not self._stored:
            self.config = parser.parse_args(args)
            return
        # Without the defaults at first, to learn which of the stored options the user overrides.
        given = parser.parse_args(args, defaults=False)
        given.pop("config", None)
        for section, stored in self._stored.items():
            names = set(vars(given.get(f"{section}.init_args") or Namespace()))
            self._extended[section] = {name for name in names if self._arguments.only_extends(f"{section}.{name}")}
            for name in names - self._extended[section]:
                stored.forget(name)
        self.config = parser.parse_object(given)

    def instantiate_classes(self) -> None:
        config = self.config
        is_ready = is_subclass(config.model.class_path, ReadyTask)
        data = self._build("data", config) if config.get("data") else None
        if is_ready:
            self._complete_task(config.model, data)
        self.pruner_options = _pruner_options(config.trainer.callbacks)
        if self.command == "fit":
            self._check_checkpoint_names(config.trainer.callbacks)
        self.config = config.clone()
        if self.command != "fit":
            self._simplify_trainer(self.config.trainer)
        if is_ready and self._checkpoint_file():
            # The checkpoint replaces them. A resumed run keeps its start, which its teacher and budget may refer to.
            options = self.config.model.init_args
            keep = self.command == "fit" and options.checkpoint and is_file(options.checkpoint)
            options.update(Namespace({name: None for name in STARTING_POINTS if not (keep and name == "checkpoint")}))
        config.ckpt_path = None
        self._recipe = self._dump(config) if self.command == "fit" else ""
        self.model, self.datamodule = self._build("model", self.config), data
        rest = self.config.clone()
        rest.model = rest.data = None
        self.config_init = self.parser.instantiate_classes(rest)
        add_configured_optimizers(self)
        self.trainer = self.instantiate_trainer()

    def _check_checkpoint_names(self, callbacks: Any) -> None:
        """A fixed name must not be that of the run's first weights or teacher. The run that it resumes may go on."""
        inputs = [name for name in self.inputs if name != self.config.ckpt_path]
        for callback in _listed(callbacks):
            options = callback.get("init_args", Namespace())
            if options.get("enable_version_counter") is False and options.get("dirpath"):
                names = [options.get("filename"), "last" if options.get("save_last") else None]
                for name in filter(None, names):
                    advice = "Give ModelCheckpoint another dirpath or filename."
                    check_not_an_input(join(options.dirpath, f"{name}.ckpt"), inputs, advice)

    def _build(self, section: str, config: Namespace) -> Any:
        if not (stored := self._stored.get(section)):
            return self.parser.instantiate_classes(Namespace({section: config[section]}))[section]
        # The user's own options may name classes. The stored ones join them only once those have been built.
        given = vars(options_parser(stored.cls)[0].instantiate_classes(config[section].init_args))
        return stored.build(stored.merged({**given, **config[section].get("dict_kwargs", {})}, self._extended[section]))

    def _dump(self, config: Namespace) -> str:
        """The whole configuration, as a recipe. What may not be parsed is left for the checkpoint to supply again."""
        text = self.parser.dump(config, skip_none=False)
        if not self._stored:
            return text
        recipe = yaml.safe_load(text)
        for section, stored in self._stored.items():
            options = stored.merged(recipe[section]["init_args"], self._extended[section])
            unsafe = [name for name, value in stored.options.items() if not is_safe_in_recipe(value)]
            recipe[section]["init_args"] = {name: value for name, value in options.items() if name not in unsafe}
        return yaml.safe_dump(recipe, sort_keys=False)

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
        stored = self._stored.get("model")
        if options.num_classes is None and not (stored and "num_classes" in stored.options):
            options.num_classes = getattr(data, "num_classes", None)

    def _simplify_trainer(self, trainer: Namespace) -> None:
        if not trainer.callbacks:
            trainer.enable_checkpointing = False
        if self.command in ("validate", "test"):
            return
        # One process sees every image once, and in order.
        devices = trainer.devices[:1] if isinstance(trainer.devices, list) else 1
        trainer.update(Namespace(devices=devices, num_nodes=1, strategy="auto", sync_batchnorm=False, logger=False))
        if self.command == "predict":
            return
        is_needed = is_users_callback if self.command == "sweep" else prepares_batches
        own = [each for each in _listed(trainer.callbacks) if is_needed(find_class(each.class_path) or object)]
        trainer.update(Namespace(callbacks=own or None, enable_progress_bar=False, enable_checkpointing=False))

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Any]) -> pl.Trainer:
        given = config["callbacks"] if isinstance(config["callbacks"], list) else [config["callbacks"]]
        if self.config.ckpt_path and not any(isinstance(callback, RestorePrunedCallback) for callback in given):
            callbacks = [*callbacks, RestorePrunedCallback()]
        if self.config.ckpt_path == "last" and self.command != "fit":
            callbacks = [*callbacks, RequireLastCheckpoint()]
        if self._recipe and not config["fast_dev_run"]:
            callbacks = [*callbacks, SaveRecipe(self._recipe)]
        return super()._instantiate_trainer(config, callbacks)

    def _checkpoint_file(self) -> str | None:
        path = self.config.ckpt_path
        return path if path and path not in SYMBOLIC_PATHS else None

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


def _listed(callbacks: Any) -> list[Namespace]:
    """The recipe's callbacks, which it may give as a list, as one, or not at all."""
    return [
        entry for entry in (callbacks if isinstance(callbacks, list) else [callbacks]) if isinstance(entry, Namespace)
    ]


def _pruner_options(callbacks: Any) -> dict[str, Any]:
    for callback in _listed(callbacks):
        if is_subclass(callback.class_path, PruningCallback):
            return dict(vars(callback.get("init_args", Namespace())))
    return {}


def build_cli(command: str, argv: Sequence[str], add_options: Callable[[Any], None] | None = None) -> PrunekitCLI:
    """`add_options(parser)` adds a command's own options, which are then found in the result's `config`."""
    search_working_folder()
    ready_classes()  # jsonargparse finds a class by its bare name only once it has been imported.
    arguments, stored = Arguments.read(argv), {}
    if not arguments.asks_for_help:
        # Last, so that the `ckpt_path: null` of a saved configuration does not undo it.
        paths = [value for key, value, _ in arguments.settings if key == "ckpt_path" and value]
        if paths:
            arguments.argv.append(f"--ckpt_path={paths[-1]}")
            arguments.settings.append(Setting("ckpt_path", paths[-1]))
        if command == "fit" and paths and not arguments.last("config"):
            raise ConfigError(
                "To resume, give the run's recipe too: -c config.yaml, from its log folder. "
                "To start a new run from these weights, pass them as --model.checkpoint."
            )
        stored = stored_sections(arguments)
    base = import_module(f"{arguments.package}.cli").LightningCLI
    with as_config_errors(arguments, [Setting(f"{name}.class_path", part.class_path) for name, part in stored.items()]):
        return type("PrunekitCLI", (PrunekitCLI, base), {})(command, arguments, stored, add_options)


class RequireLastCheckpoint(PrunekitCallback):
    """Stops a run for which Lightning found no last checkpoint, since it would score the starting weights."""

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise CheckpointError(
                "--ckpt_path last finds no checkpoint. Give the file's path, or the recipe of a run whose "
                "ModelCheckpoint has a dirpath and save_last: true."
            )

    on_test_start = on_predict_start = on_validation_start


class SaveRecipe(PrunekitCallback):
    """Writes the whole configuration beside the logs. Lightning's own callback cannot be sent to spawned ranks."""

    def __init__(self, text: str) -> None:
        self.text = text

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        folder = trainer.log_dir  # Every rank must ask: it is a broadcast.
        if trainer.is_global_zero and folder:
            # Without a logger this is the working folder, where config.yaml may be the user's own recipe.
            path = free_path(join(folder, "config.yaml"), may_replace=lambda content: content == self.text.encode())
            write_text(path, self.text)
