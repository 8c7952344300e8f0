"""A model, its data and an example input, from a recipe, a checkpoint or both: for the commands that read one."""

import argparse
import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from prunekit.callbacks.base import PrunekitCallback
from prunekit.checkpoint import load_pruned, read_checkpoint, stored_plan
from prunekit.checkpoint.plan import Plan
from prunekit.commands.trainer_cli import build_cli
from prunekit.data.base import ReadyDataModule
from prunekit.errors import ConfigError, DataError, PrunekitError, is_misconfiguration
from prunekit.program import Program
from prunekit.tasks import DetectionTask
from prunekit.tasks.base import ReadyTask
from prunekit.trainer.tracking.steps import StepTracer
from prunekit.utils.effects import Sandbox
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.files import PathLike, file_name, is_file, is_folder
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy, working_copy

_MOST_ELEMENTS = 1 << 28
_RECIPES = (".yaml", ".yml")
_CHECKPOINTS = (".ckpt", ".pt", ".pth", ".safetensors", ".onnx", ".pt2")


@dataclass
class Loaded:
    """What `load` built.

    Attributes:
        module: The LightningModule, on the CPU and in eval mode.
        data: The data module, if one was named. It has read nothing yet.
        trainer: The recipe's Trainer on one device, without logger, progress bar or most callbacks.
        plan: The checkpoint's plan, if it holds one.
        pruner_options: Those of the recipe's pruning callback, if it has one.
        inputs: The values on the command line and in its recipes that may name a file to read.
        weights_only: False if the user trusts the checkpoint to hold Python objects.
    """

    module: pl.LightningModule
    data: pl.LightningDataModule | None
    trainer: pl.Trainer
    plan: Plan | None
    pruner_options: Mapping[str, Any]
    inputs: Sequence[str]
    weights_only: bool = True

    @property
    def network(self) -> nn.Module:
        """What to count or export: a ready task's `net`, or else the module."""
        return self.module.net if isinstance(self.module, ReadyTask) else self.module

    def example_input(self) -> Any:
        """A batch of one for `network`: a tensor, or for a detector a list of one image.

        It is the module's `example_input_array`, or else the first validation (or training, or test) image. Where
        the data is out of reach, it is noise of the shape that the plan records.
        """
        if self.module.example_input_array is not None:
            return self.module.example_input_array
        try:
            return self._first_sample()
        except PrunekitError:
            if not self.plan or len(self.plan.input_shapes) != 1:
                raise
        noise = torch.rand(self.plan.input_shapes[0], generator=torch.Generator().manual_seed(0))
        return [noise] if isinstance(self.module, DetectionTask) else noise

    def evaluate(self, split: str = "val") -> dict[str, float]:
        """What the module logs on the `val` or the `test` split. Your code writes no file, such as its best weights."""
        trainer: Any = self.trainer
        run = trainer.validate if split == "val" else trainer.test
        with contextlib.ExitStack() as stack:
            if not isinstance(self.module, ReadyTask):
                (self.data or self.module).prepare_data()  # whose downloads must last
                stack.enter_context(Sandbox([self.module, *trainer.callbacks]).entered())
            results = run(self.module, datamodule=self.data, verbose=False)
        return {name: value for figures in results for name, value in figures.items()}

    def _first_sample(self) -> Any:
        source = self.data or self.module
        source.prepare_data()
        if not isinstance(source, ReadyTask):
            source.setup("fit")
        for split in ("val", "train", "test"):
            try:
                loader = getattr(source, f"{split}_dataloader")()
            except Exception as error:
                if is_misconfiguration(error) or (isinstance(error, DataError) and split == "val"):
                    continue
                raise
            return _input_of(next(iter(loader[0] if isinstance(loader, list) else loader)))[:1]
        raise ConfigError(
            "There is no example input. Name the data in a recipe, or set the module's example_input_array."
        )


def _input_of(batch: Any) -> Any:
    inputs = next(iter(batch.values())) if isinstance(batch, Mapping) else batch
    inputs = inputs[0] if inputs is batch and not isinstance(batch, Tensor) else inputs
    return inputs if isinstance(inputs, Tensor) else list(inputs)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """`-c` and `--ckpt_path`. Parse with `parse_known_args`, and give the rest to `load` as overrides."""
    parser.add_argument(
        "-c", "--config", action="append", default=[], help="a recipe; a ready task's checkpoint needs none"
    )
    parser.add_argument("--ckpt_path", help="a dense or pruned checkpoint, or a safetensors export")
    parser.epilog = "Other options override the recipe, as in `prunekit fit`: --data.root PATH, --model.model NAME."


def parse_with_subject(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, list[str], str | None]:
    """The options, the overrides, and the first word unless that is a recipe or a checkpoint, which become options."""
    # By hand, since argparse would take the value of an override for it.
    subject = argv[0] if argv and not argv[0].startswith("-") else None
    options, overrides = parser.parse_known_args(argv[subject is not None :])
    if subject and subject.lower().endswith(_RECIPES):
        options.config, subject = [subject, *options.config], None
    elif subject and not options.ckpt_path and (subject.lower().endswith(_CHECKPOINTS) or is_file(subject)):
        options.ckpt_path, subject = subject, None
    return options, overrides, subject


def check_page_name(output: str) -> None:
    if file_name(output).suffix.lower() not in (".html", ".htm") or is_folder(output):
        raise ConfigError(f"--output {output} must name an .html file.")


def load(
    recipes: Sequence[PathLike] = (),
    checkpoint: PathLike | None = None,
    overrides: Sequence[str] = (),
    *,
    to_sweep: bool = False,
) -> Loaded:
    """Build what the recipes, the checkpoint and the overrides (`["--data.root", "bccd"]`) describe.

    With a checkpoint, nothing is downloaded, and the module has the checkpoint's sizes and weights. `to_sweep` leaves
    what a training step needs: the layers in the modes in which they were built, and the user's own callbacks.
    """
    argv = [word for recipe in recipes for word in ("-c", str(recipe))]
    argv += [*overrides, *(["--ckpt_path", str(checkpoint)] if checkpoint else [])]
    cli = build_cli("sweep" if to_sweep else "load", argv)
    module, path, plan = cli.model, cli.config.ckpt_path, None
    module.configure_model()
    if path:
        content = read_checkpoint(path, weights_only=cli.config.weights_only)
        plan = stored_plan(content, path)
        if isinstance(module, ReadyTask):
            module.adopt(content, path)
            if module.classes and isinstance(cli.datamodule, ReadyDataModule):
                cli.datamodule.use_classes(module.classes)
        load_pruned(module, path, weights_only=cli.config.weights_only)
    if not to_sweep:
        module.eval()
    return Loaded(module, cli.datamodule, cli.trainer, plan, cli.pruner_options, cli.inputs, cli.config.weights_only)


def add_shape_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input_shape", nargs="+", metavar="SIZE", help="use noise of this shape, such as 1x3x224x224, as the example"
    )


def noise_for(model: nn.Module, words: list[str]) -> Any:
    """An input of the typed shape. Three sizes may be one image: for a detector's list, or in need of a batch axis."""
    text = " ".join(words)
    sizes = re.split(r"\s*[,xX*\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip().strip("()[]").strip().rstrip(","))
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", size) for size in sizes):
        raise ConfigError(f"--input_shape {text!r} is not a shape. Give positive whole numbers, as in 1x3x224x224.")
    if torch.tensor(list(map(float, sizes)), dtype=torch.float64).prod() > _MOST_ELEMENTS:
        raise ConfigError(f"--input_shape {text} has more than {_MOST_ELEMENTS:,} elements. Give that of one sample.")
    noise = torch.rand(list(map(int, sizes)), generator=torch.Generator().manual_seed(0))
    by_rank: dict[int, list[Any]] = {3: [[noise], noise[None]], 4: [list(noise)]}
    copy = working_copy(model)
    for candidate in by_rank.get(noise.ndim, []):
        with isolated(), suppress_model_errors():
            Program.of(candidate).run(copy)
            return candidate
    return noise


def watch_first_step(
    loaded: Loaded, exclude: list[str], input_shape: list[str] | None, ignore_outputs: Collection[str] = ()
) -> StepTracer:
    """For a module without `forward`: follow one training step of a copy, as a pruner would."""
    if input_shape:
        raise ConfigError(f"{type(loaded.module).__name__} has no forward method for --input_shape. Leave it out.")
    module = scratch_copy(loaded.module).train()
    callback = _TraceFirstStep(StepTracer(module, exclude=exclude, ignore_outputs=ignore_outputs))
    trainer: Any = loaded.trainer
    others, trainer.callbacks, trainer.num_sanity_val_steps = trainer.callbacks, [callback], 0
    try:
        with contextlib.suppress(_StepTraced):
            trainer.fit(module, datamodule=loaded.data)
    finally:
        trainer.callbacks = others
    if not callback.tracer.paths:
        raise ConfigError(
            f"{type(module).__name__} has no forward method, and its first training step ran no layer. Give it one."
        )
    return callback.tracer


class _StepTraced(Exception):
    """Ends the fit ahead of its first backward."""


class _TraceFirstStep(PrunekitCallback):
    def __init__(self, tracer: StepTracer) -> None:
        self.tracer = tracer

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, index: int) -> None:
        self._release()
        self._cleanup.enter_context(self.tracer.watching("training_step", batch))

    def on_before_backward(self, trainer: pl.Trainer, module: pl.LightningModule, loss: torch.Tensor) -> None:
        raise _StepTraced
