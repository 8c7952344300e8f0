"""`max_drop=0.01` on the flowers, from the dense ResNet-18 of the accuracy benchmark. It fills docs/results.md."""

import argparse
import time
from pathlib import Path

import pytorch_lightning as pl
from torch.utils.data import DataLoader, TensorDataset

import prunekit
from benchmarks.accuracy.meters import flops
from benchmarks.accuracy.pretrained import Flowers
from benchmarks.accuracy.protocol import prepare_process
from benchmarks.accuracy.store import Store
from benchmarks.pages import markdown_table, put

LR, VALIDATIONS, SEEDS = 3e-4, 6, (0, 1)


def pruned(store: Store, seed: int) -> list[str]:
    problem = store.problem
    net = store.networks(store.dense_run(seed))["net"]
    dense_flops, start = flops(problem, net), time.process_time()
    pl.seed_everything(seed, verbose=False)
    pruner = prunekit.AutoPruningCallback(monitor="val_accuracy", mode="max", max_drop=0.01)
    trainer = pl.Trainer(
        accelerator="cpu",
        precision=problem.precision,
        max_steps=problem.extra_steps,
        val_check_interval=problem.extra_steps // VALIDATIONS,
        callbacks=[pruner, prunekit.DistillationCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = DataLoader(TensorDataset(*problem.splits["val"]), problem.batch_size)
    trainer.fit(
        problem.task(LR, problem.extra_steps, net), problem.loader(problem.extra_steps, 2 * seed + 1), validation
    )
    stages = ", ".join(f"{share:.0%}" for _, share in pruner.history)
    dense = store.tested(store.dense_run(seed))
    scores = [f"{problem.score(net, split) - dense[split]:+.1f}" for split in ("val", "test")]
    seconds = time.process_time() - start
    return [str(seed), stages, f"{flops(problem, net) / dense_flops:.1%}", *scores, f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.max_drop", description=__doc__)
    parser.add_argument("--flowers", type=Path, default=Flowers.root, help="see benchmarks/README.md")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"), help="the accuracy benchmark's")
    options = parser.parse_args()
    store = Store(Flowers(options.flowers), options.runs)
    lines = []
    for seed in SEEDS:
        lines.append(pruned(store, seed))
        print(*lines[-1], sep=" | ", flush=True)
    put("max_drop", markdown_table(["Seed", "Stages", "FLOPs", "Validation", "Test", "CPU s"], lines))


if __name__ == "__main__":
    prepare_process()
    main()
