"""One run: every row goes through the same Trainer, and differs only in its first weights and its callbacks."""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

import prunekit
from benchmarks.accuracy.meters import flops
from benchmarks.accuracy.peer import prune_with_peer
from benchmarks.accuracy.problems import Problem
from prunekit import Term
from prunekit.losses import CWDLoss, FeatureMSE, KLDivergence

# The distillation terms that a row can name. Teacher and student are tapped at the same module.
_TERMS = {
    # The classifiers'
    "kl": ("net.{last}", partial(KLDivergence, tau=4)),
    # The detector's. Its classes do not share a softmax, so its logits are compared over positions.
    "logits_cwd": ("net.head.classification_head.cls_logits", CWDLoss),
    "fpn_mse": ("net.backbone.fpn", FeatureMSE),
}
_ONE_SHOT = {"auto": prunekit.AutoPruner, "lasso": prunekit.LassoPruner}


def make_terms(problem: Problem, weights: Mapping[str, float]) -> list[Term]:
    terms = []
    for name, weight in weights.items():
        path, loss = _TERMS[name]
        path = path.format(last=problem.output_layers[0])
        terms.append(Term(student=path, teacher=path, loss=loss(), weight=weight, name=name))
    return terms


@dataclass(frozen=True)
class Method:
    """`kind` is dense, continued, resized, peer, auto, fisher or lasso. `distill` gives each named term's weight.

    With fine-tuning, auto is `AutoPruningCallback` and `DistillationCallback` with the budget and `options`.
    """

    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    distill: dict[str, float] = field(default_factory=dict)

    @property
    def starts_afresh(self) -> bool:
        return self.kind == "dense"


@dataclass(frozen=True)
class Run:
    method: Method
    keep: float
    lr: float
    seed: int


@dataclass
class Outcome:
    net: nn.Module
    after_cut: nn.Module | None
    figures: dict[str, Any]


class Resized(nn.Module):
    """A network behind a resize of its images. Bicubic keeps more accuracy than bilinear."""

    def __init__(self, net: nn.Module, size: int) -> None:
        super().__init__()
        self.net, self.size = net, size

    def forward(self, images: Tensor) -> Tensor:
        return self.net(nn.functional.interpolate(images, self.size, mode="bicubic"))


class _LastCut(pl.Callback):
    """Keeps the weights as they were before the first step at the final widths."""

    def __init__(self, dense: nn.Module) -> None:
        self.size = _size(dense), prunekit.Plan.of(dense).edits
        self.weights: dict[str, Tensor] | None = None
        self.step: int | None = None

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if (size := (_size(pl_module.net), prunekit.Plan.of(pl_module.net).edits)) != self.size:
            self.size, self.step, self.weights = size, trainer.global_step, copy.deepcopy(pl_module.net.state_dict())


class _FastLayout(pl.Callback):
    """Channels-last, which is faster on a CPU, for as long as it is safe.

    With AVX2, torch 2.14 corrupts memory in the backward pass of a strided 1x1 convolution on fewer than 8 channels.
    """

    size = 0

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if (size := _size(pl_module.net)) != self.size:
            self.size = size
            convs = [layer for layer in pl_module.net.modules() if isinstance(layer, nn.Conv2d)]
            unsafe = any(
                conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.in_channels < 8 for conv in convs
            )
            pl_module.net.to(memory_format=torch.contiguous_format if unsafe else torch.channels_last)

    def on_train_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.net.to(memory_format=torch.channels_last)


def train(problem: Problem, run: Run, dense: nn.Module | None) -> Outcome:
    """Train `run` from the `dense` network of its seed, and score it on the validation split."""
    steps = problem.dense_steps if run.method.starts_afresh else problem.extra_steps
    # Fine-tuning must not replay the batches on which the dense network started.
    loader = problem.loader(max(steps, 1), 2 * run.seed + (not run.method.starts_afresh))
    pl.seed_everything(run.seed, verbose=False)

    wall, cpu = time.perf_counter(), time.process_time()
    task = problem.task(run.lr, steps, None if dense is None else _first_network(problem, run, dense))
    last_cut = _LastCut(task.net if dense is None or run.method.starts_afresh else dense)
    trainer = pl.Trainer(
        accelerator="cpu",
        precision=problem.precision,
        max_steps=steps,
        callbacks=[*_callbacks(problem, run, dense), last_cut, _FastLayout()],
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if steps:
        trainer.fit(task, loader)
    elif run.method.kind in _ONE_SHOT:
        pruner = _ONE_SHOT[run.method.kind](task.net.eval(), problem.example(), keep=run.keep, **run.method.options)
        pruner.prune(problem.splits["train"][0].split(problem.batch_size), progress=False)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    net, after_cut = task.net, None
    net.zero_grad()
    if last_cut.weights is not None:
        after_cut = copy.deepcopy(net)
        after_cut.load_state_dict(last_cut.weights)
    figures = {
        "val": round(problem.validation_score(net), 3),
        "flops": flops(problem, net),
        "params": _size(net),
        "steps": trainer.global_step,
        "cut_step": last_cut.step,
        "cpu_s": round(cpu, 1),
        "wall_s": round(wall, 1),
        "edits": prunekit.Plan.of(net).edits,
        "widths": " ".join(str(layer.out_channels) for layer in net.modules() if isinstance(layer, nn.Conv2d)),
    }
    if dense is not None and figures["flops"] > run.keep * flops(problem, dense):
        raise RuntimeError(f"{run} ended over its budget, at {figures['flops']} FLOPs.")
    return Outcome(net, after_cut, figures)


def _first_network(problem: Problem, run: Run, dense: nn.Module) -> nn.Module:
    if run.method.kind == "peer":
        return prune_with_peer(problem, dense, run.keep, problem.calibration_batches(run.seed), **run.method.options)
    if run.method.kind == "resized":
        smaller = (Resized(dense, size) for size in range(problem.example().shape[-1], 0, -2))
        budget = run.keep * flops(problem, dense)
        return copy.deepcopy(next(net for net in smaller if flops(problem, net) <= budget))
    return copy.deepcopy(dense)


def _callbacks(problem: Problem, run: Run, dense: nn.Module | None) -> list[pl.Callback]:
    method = run.method
    callbacks: list[pl.Callback] = []
    options = {"keep": run.keep, "round_to": problem.round_to, **method.options}
    if method.kind == "auto":
        callbacks += [prunekit.AutoPruningCallback(keep=run.keep, **method.options), prunekit.DistillationCallback()]
    if method.kind == "fisher":
        callbacks.append(prunekit.GroupFisherPruningCallback(**options))
    if method.kind == "lasso":
        callbacks.append(prunekit.LassoPruningCallback(**options))
    if method.distill:
        # The peer has cut the student before the fit, so the callback's own copy of it would not be dense.
        teacher = problem.task(run.lr, 1, copy.deepcopy(dense)) if method.kind == "peer" else None
        callbacks.append(prunekit.DistillationCallback(terms=make_terms(problem, method.distill), teacher=teacher))
    return callbacks


def _size(net: nn.Module) -> int:
    return sum(parameter.numel() for parameter in net.parameters())
