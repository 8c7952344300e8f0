"""`prunekit sweep`: one model at several budgets, each timed and validated, from one measurement."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch

from prunekit.analysis.sites import DEFAULT_CUTS, KINDS
from prunekit.callbacks.auto import AutoPruningCallback
from prunekit.checkpoint import load_state
from prunekit.commands import Parser
from prunekit.commands.shared.arguments import check_not_an_input
from prunekit.commands.shared.classes import is_users_callback
from prunekit.commands.shared.loading import (
    add_model_options,
    add_shape_option,
    check_page_name,
    load,
    noise_for,
    parse_with_subject,
)
from prunekit.commands.shared.pruner_options import add_pruner_options, fill_pruner_options
from prunekit.errors import ConfigError, DataError, warn
from prunekit.pruning.auto.pruner import AutoPruner
from prunekit.pruning.sweep import Candidate, sweep_with
from prunekit.report.history import scalar_metrics
from prunekit.report.sweep import Size, SweepReport
from prunekit.surgery.tensors import named_tensors
from prunekit.trainer.copies.pairs import renewing_references
from prunekit.trainer.measuring.scoreboard import Scoreboard
from prunekit.utils.files import check_writable, file_name, free_path, join
from prunekit.utils.log import show
from prunekit.utils.options import check_fraction

_PRUNER_OPTIONS = ("samples", "cuts", "exclude", "ignore_outputs", "round_to", "min_group_keep")
_ONE_EPOCH = ("max_epochs=1", "max_steps=-1", "min_epochs=null", "num_sanity_val_steps=0", "fast_dev_run=false")


def main(argv: Sequence[str]) -> None:
    options, overrides = _parse(argv)
    overrides += [f"--trainer.{setting}" for setting in _ONE_EPOCH]
    loaded = load(options.config, options.ckpt_path, overrides, to_sweep=True)
    output = options.output or free_path("sweep.html")
    check_not_an_input(output, loaded.inputs)
    check_writable(os.path.dirname(output) or ".")
    if options.save:
        check_writable(options.save_dir or ".")
    fill_pruner_options(options, loaded.pruner_options)
    options.cuts = options.cuts or loaded.pruner_options.get("cuts", DEFAULT_CUTS)
    sweeping = _Sweeping(
        options.keeps,
        options.save,
        options.save_dir,
        resource=options.resource or options.budget.resource,
        example_input=noise_for(loaded.module, options.input_shape) if options.input_shape else None,
        **{name: getattr(options, name) for name in _PRUNER_OPTIONS},
    )
    trainer: Any = loaded.trainer
    trainer.callbacks = [*(each for each in trainer.callbacks if is_users_callback(type(each))), sweeping]
    with contextlib.suppress(_Swept):
        trainer.fit(loaded.module, datamodule=loaded.data)
    if sweeping.report is None:
        raise DataError("The training data gave no batch to calibrate on. Check it, and limit_train_batches.")
    show(f"{sweeping.report}\n")
    json_path = sweeping.report.save(output, replaces=bool(options.output))
    show(f"Wrote {', '.join([*sweeping.paths, output])} and {json_path}.")


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser("sweep", "Prune a model to several budgets from one measurement, and time and validate each.")
    parser.usage = "%(prog)s [RECIPE | CHECKPOINT] [options]"
    add_model_options(parser)
    budgets: dict[str, Any] = {"type": float, "metavar": "KEEP"}
    parser.add_argument("--keeps", nargs="+", default=[0.75, 0.5, 0.25], help="default: 0.75 0.5 0.25", **budgets)
    parser.add_argument("--save", nargs="*", help="write these models, or all, as keep-0.5.ckpt and so on", **budgets)
    parser.add_argument("--save_dir", metavar="FOLDER", help="for those checkpoints; default: the working folder")
    parser.add_argument("-o", "--output", help="default: sweep.html, or sweep-v1.html if that is taken")
    parser.add_argument("--samples", type=int, default=512, help="training samples to calibrate on (512)")
    parser.add_argument("--cuts", nargs="+", choices=KINDS, help="what may be cut; default: as the recipe's pruner")
    add_shape_option(parser)
    add_pruner_options(parser)
    options, overrides, subject = parse_with_subject(parser, argv)
    if subject:
        raise ConfigError(f"{subject} is not expected here. Name one recipe or checkpoint first, and others by option.")
    if options.output:
        check_page_name(options.output)
    options.keeps = sorted({*options.keeps, *(options.save or ())}, reverse=True)
    for keep in options.keeps:
        check_fraction("--keeps", keep)
    if options.save == [] or (options.save is None and options.save_dir):
        options.save = options.keeps
    options.save, options.save_dir = options.save or [], options.save_dir or ""
    return options, overrides


class _Swept(Exception):
    """Ends the fit ahead of its first step."""


class _Sweeping(AutoPruningCallback):
    """Sweeps where its parent would cut, and so has the same groups and samples, and the same dry validation.

    Args:
        saved: The budgets whose models are written into `folder`.

    Attributes:
        paths: Of the checkpoints that it wrote.
    """

    pruner: AutoPruner

    def __init__(self, keeps: Sequence[float], saved: Sequence[float], folder: str, **options: Any) -> None:
        super().__init__(min(keeps), start_step=0, **options)
        self.keeps, self.saved, self.folder = keeps, saved, folder
        self.report: SweepReport | None = None
        self.paths: list[str] = []

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError("The model has lazy layers, and so no trained weights to sweep. Give --ckpt_path FILE.")

    def _event(self, trainer: Any, pl_module: pl.LightningModule) -> None:
        assert self._tracker is not None
        if self._is_untrained(trainer, pl_module):
            warn("The model has yet to learn its task, so these figures say little. Give a trained one: --ckpt_path.")
        self._tracker.apply_new_wirings()
        analysis, verdict, is_dense = self.pruner.analysis, self.verdict, self.plan.is_empty
        assert analysis.program is not None
        self.pruner.run.progress = sys.stderr.isatty()
        found = sweep_with(self.pruner, analysis.program, self.keeps)
        self._tracker.after_cut()
        self.report = SweepReport(
            type(pl_module).__name__,
            self.pruner.budget.noun,
            analysis.input_shapes,
            found.timed_on,
            is_dense,
            verdict.samples,
            self._size(found.dense, verdict.dense),
            [self._try_out(trainer, candidate) for candidate in found],
        )
        trainer.callbacks = [self]  # the user's would take this end for a failure
        raise _Swept

    def _try_out(self, trainer: pl.Trainer, candidate: Candidate) -> Size:
        """Give the module the candidate's weights, validate it, and save it if that was asked for."""
        assert self._tracker is not None
        module = trainer.lightning_module
        tensors = {key: slot.tensor for key, slot in named_tensors(candidate.model).items()}
        today = named_tensors(module)
        self._refitted |= {
            key for key, x in tensors.items() if key not in today or not torch.equal(x, today[key].tensor)
        }
        with renewing_references(trainer):
            load_state(module, tensors, candidate.plan, source="A model of the sweep")
        scores = Scoreboard(self.pruner).scores(trainer, self._tracker) if self.verdict.dense else None
        size = self._size(candidate, scalar_metrics(scores.metrics) if scores else {})
        if candidate.keep in self.saved:
            self.paths.append(path := free_path(join(self.folder, f"keep-{candidate.keep:g}.ckpt")))
            trainer.save_checkpoint(path, weights_only=True)
            size.checkpoint = str(file_name(path))
        return size

    def _size(self, each: Candidate, metrics: dict[str, float]) -> Size:
        assert self.pruner.analysis.program is not None
        latency_ms = 1000 * each.seconds / self.pruner.analysis.program.samples
        return Size(each.keep, each.flops, each.params, latency_ms, each.agreement, each.moved, metrics)
