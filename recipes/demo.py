"""Trains a small RetinaNet on generated shapes, halves its FLOPs, and reloads it in a new process.

    python demo.py [--out runs/demo]

It needs no data, no download and no GPU.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch

import prunekit
from prunekit.data import VOCDataModule, write_shapes
from prunekit.tasks import DetectionTask
from prunekit.utils.files import write_text

SIZE = 64
NETWORK = {"widths": [16, 32, 48, 64], "fpn_channels": 32, "norm_groups": 8, "anchor_size": 12}
NETWORK |= {"min_size": SIZE, "max_size": SIZE, "topk_candidates": 100, "detections_per_img": 20}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def build(**options: object) -> DetectionTask:
    return DetectionTask("small_retinanet", num_classes=3, model_args=NETWORK, **options)


def trainer(**options: object) -> pl.Trainer:
    return pl.Trainer(accelerator="cpu", enable_progress_bar=sys.stdout.isatty(), **QUIET, **options)


def train_and_prune(out: Path, data: VOCDataModule, dense_epochs: int, pruning_epochs: int) -> str:
    """Returns the pruning fit's verdict."""
    print("Training the dense detector")
    dense = trainer(max_epochs=dense_epochs, limit_val_batches=0)
    dense.fit(build(lr=5e-3), data)
    dense.save_checkpoint(out / "dense.ckpt")

    print("Pruning it to half its FLOPs, and distilling the dense model into it")
    pruning = prunekit.AutoPruningCallback(keep=0.5)
    callbacks = [pruning, prunekit.DistillationCallback()]
    pruned = trainer(max_epochs=pruning_epochs, check_val_every_n_epoch=pruning_epochs, callbacks=callbacks)
    pruned.fit(build(lr=3e-3, checkpoint=out / "dense.ckpt"), data)
    pruned.save_checkpoint(out / "pruned.ckpt")
    return str(pruning.verdict)


def compare(out: Path, data: VOCDataModule) -> None:
    """Everything here comes from the two files, and the class that built the dense model."""
    rows = {}
    for name in ("dense", "pruned"):
        task = prunekit.load_pruned(build(), out / f"{name}.ckpt")
        (scores,) = trainer().test(task, data, verbose=False)
        cost = prunekit.count(task.net.eval(), [torch.rand(3, SIZE, SIZE)])
        rows[name] = {"mAP": scores["test_map"], "AP50": scores["test_ap50"]}
        rows[name] |= {"MFLOPs": cost.flops / 1e6, "k parameters": cost.params / 1e3}
    print(f"\n{'test split':<14}{'dense':>10}{'pruned':>10}{'kept':>8}")
    for figure, dense in rows["dense"].items():
        pruned = rows["pruned"][figure]
        digits = 3 if "AP" in figure else 1
        print(f"{figure:<14}{dense:>10.{digits}f}{pruned:>10.{digits}f}{pruned / dense if dense else 0:>8.0%}")
    print("The pruned model has trained for longer, so on a task this easy it may score higher.")
    write_text(out / "results.json", json.dumps(rows, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    parser.add_argument("--epochs", type=int, nargs=2, default=(10, 8), metavar=("DENSE", "PRUNING"))
    parser.add_argument("--compare", action="store_true", help="only load the checkpoints, and compare them")
    options = parser.parse_args()
    for library in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)
    logging.getLogger("prunekit").setLevel(logging.WARNING)  # The verdict is printed last instead.
    warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")
    torch.set_num_threads(1)  # Layers this small gain nothing from more.
    pl.seed_everything(0, verbose=False)
    data = VOCDataModule(options.out / "shapes", batch_size=8)
    if options.compare:
        compare(options.out, data)
        return

    start = time.perf_counter()
    print(f"Drawing circles, squares and triangles into {options.out / 'shapes'}")
    write_shapes(options.out / "shapes", train=400, val=40, test=100, size=SIZE)
    verdict = train_and_prune(options.out, data, *options.epochs)
    print("Loading both checkpoints in a new process", flush=True)
    subprocess.run([sys.executable, __file__, "--compare", "--out", options.out], check=True)
    print(
        f"\nDone in {time.perf_counter() - start:.0f} s. Next: prunekit test --ckpt_path {options.out / 'pruned.ckpt'}"
    )
    print(f"\n{verdict}")


if __name__ == "__main__":
    main()
