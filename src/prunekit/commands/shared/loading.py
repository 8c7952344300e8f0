"""A model, its data and an example input, from a recipe, a checkpoint or both: for inspect, export and report."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from prunekit.checkpoint import load_pruned, read_checkpoint, stored_plan
from prunekit.checkpoint.plan import Plan
from prunekit.commands.trainer_cli import build_cli
from prunekit.data.base import ReadyDataModule
from prunekit.errors import ConfigError, DataError, PrunekitError, is_misconfiguration
from prunekit.tasks import DetectionTask
from prunekit.tasks.base import ReadyTask
from prunekit.utils.files import PathLike


@dataclass
class Loaded:
    """What `load` built.

    Attributes:
        module: The LightningModule, on the CPU and in eval mode.
        data: The data module, if one was named. It has read nothing yet.
        trainer: The recipe's Trainer on one device, without callbacks, logger or progress bar.
        plan: The checkpoint's plan, if it holds one.
        pruner_options: Those of the recipe's pruning callback, if it has one.
        weights_only: False if the user trusts the checkpoint to hold Python objects.
    """

    module: pl.LightningModule
    data: pl.LightningDataModule | None
    trainer: pl.Trainer
    plan: Plan | None
    pruner_options: Mapping[str, Any]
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
        """What the module logs on the `val` or the `test` split."""
        run = self.trainer.validate if split == "val" else self.trainer.test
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


def load(
    recipes: Sequence[PathLike] = (),
    checkpoint: PathLike | None = None,
    overrides: Sequence[str] = (),
) -> Loaded:
    """Build what the recipes, the checkpoint and the overrides (`["--data.root", "bccd"]`) describe.

    With a checkpoint, nothing is downloaded, and the module has the checkpoint's sizes and weights.
    """
    argv = [word for recipe in recipes for word in ("-c", str(recipe))]
    argv += [*overrides, *(["--ckpt_path", str(checkpoint)] if checkpoint else [])]
    cli = build_cli("load", argv)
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
    return Loaded(module.eval(), cli.datamodule, cli.trainer, plan, cli.pruner_options, cli.config.weights_only)
