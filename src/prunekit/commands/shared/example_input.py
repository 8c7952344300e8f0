"""Finding out how a loaded module runs its network: on an input of a given shape, or in a real training step."""

import argparse
import contextlib
import re
from collections.abc import Collection
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from prunekit.callbacks.base import PrunekitCallback
from prunekit.commands.shared.loading import Loaded
from prunekit.errors import ConfigError
from prunekit.program import Program
from prunekit.trainer.step_tracing import StepTracer
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy, working_copy

_MOST_ELEMENTS = 1 << 28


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
        with isolated(), contextlib.suppress(Exception):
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
    trainer.callbacks, trainer.num_sanity_val_steps = [callback], 0
    try:
        with contextlib.suppress(_StepTraced):
            trainer.fit(module, datamodule=loaded.data)
    finally:
        trainer.callbacks = []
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
