"""One run of a text case. Both sides get the same batches, the same loop and the same distillation terms."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch import nn
from torch.utils.data import DataLoader

import prunekit
from benchmarks.accuracy.meters import flops
from benchmarks.accuracy.peer import prune_with_peer, with_gradients
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.text.problems import Task, Text, unlabelled
from benchmarks.accuracy.training import Outcome, Run

# The peer's gradients and cuts serve several runs, and each run's time includes them.
_shared: dict[str, tuple[nn.Module, float]] = {}


class TextStore(Store):
    problem: Text

    def train(self, run: Run, dense: nn.Module | None) -> Outcome:
        problem, kind = self.problem, run.method.kind
        net, seconds = _peers_cut(problem, run, dense) if kind == "peer" else (dense or problem.network(), 0.0)
        net, start = copy.deepcopy(net), time.process_time()
        pl.seed_everything(run.seed, verbose=False)
        if problem.extra_steps and kind != "dense":
            _fit(problem, run, net, dense)
        elif kind == "auto":
            pruner = prunekit.AutoPruner(net.eval(), problem.example(), keep=run.keep, samples=problem.samples)
            pruner.prune(list(map(unlabelled, problem.calibration_batches(run.seed))), progress=False)
        seconds += time.process_time() - start
        net.zero_grad()
        figures = {
            "val": round(problem.validation_score(net), 3),
            "flops": flops(problem, net),
            "params": sum(parameter.numel() for parameter in net.parameters()),
            "cpu_s": round(seconds, 1),
            "edits": prunekit.Plan.of(net).edits,
        }
        if dense is not None and figures["flops"] > run.keep * flops(problem, dense):
            raise RuntimeError(f"{run} ended over its budget, at {figures['flops']} FLOPs.")
        return Outcome(net, None, figures)


def _once(key: Any, make: Callable[[], nn.Module]) -> tuple[nn.Module, float]:
    if repr(key) not in _shared:
        start = time.process_time()
        _shared[repr(key)] = make(), time.process_time() - start
    return _shared[repr(key)]


def _peers_cut(problem: Text, run: Run, dense: nn.Module) -> tuple[nn.Module, float]:
    key, options = (problem.root, problem.source, problem.samples, run.seed), run.method.options
    dense, batches = problem.for_peer(dense), problem.calibration_batches(run.seed)
    scored, scoring = _once(key, lambda: with_gradients(problem, dense, batches))
    # No milder share can meet the budget, and each try takes seconds.
    first_share = 1 - (run.keep if options.get("whole_embedding") else math.sqrt(run.keep))
    net, cutting = _once(
        (key, run.keep, options),
        lambda: prune_with_peer(problem, dense, run.keep, (), scored=scored, first_share=first_share, **options),
    )
    return net, cutting + (scoring if options["importance"] == "taylor" else 0)


def _fit(problem: Text, run: Run, net: nn.Module, dense: nn.Module) -> None:
    batches, callbacks = problem.training_batches(problem.extra_steps, run.seed + 1), []
    if run.method.kind == "auto":
        pruner = prunekit.AutoPruningCallback(run.keep, samples=problem.samples, example_input=problem.example())
        callbacks = [pruner, prunekit.DistillationCallback()]
    elif run.method.kind == "peer":
        teacher = Task(copy.deepcopy(dense), run.lr, 1)
        terms = _automatic_terms(teacher, batches[0])
        # Tokens cannot be compared where the peer has narrowed them.
        terms = terms if run.method.options.get("whole_embedding") else terms[:1]
        callbacks = [prunekit.DistillationCallback(terms, teacher=teacher)]
    trainer = pl.Trainer(
        accelerator="cpu",
        precision=problem.precision,
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Task(net, run.lr, len(batches)).train(), DataLoader(batches, batch_size=None))


def _automatic_terms(dense: Task, batch: Any) -> list[prunekit.Term]:
    """Those that prunekit's own rows get. The first is on the logits."""
    with prunekit.Distiller(dense.train()) as distiller:
        with distiller.watch():
            loss = dense.training_step(batch, 0)
        distiller.losses(loss)
    return list(distiller.terms)
