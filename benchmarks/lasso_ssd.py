"""LASSO against magnitude pruning to the same widths, on the small SSD that recipes/bccd_ssd.yaml trains.

    python -m benchmarks.lasso_ssd --data path/to/bccd [--checkpoint runs/bccd_ssd/dense.ckpt]

Every model starts from the same checkpoint and is fine-tuned on the same batches. Each method's learning rate is
chosen on the validation images, at the hardest setting; the test split is read once for each finished model.
Results are written as they come, and a second run goes on where the first stopped.
"""

import argparse
import copy
import itertools
import json
import logging
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import prunekit
from benchmarks.pages import markdown_table, put
from prunekit.data import VOCDataModule
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.importance.magnitude import magnitudes
from prunekit.pruning.repair import repair
from prunekit.tasks import DetectionTask
from prunekit.utils.files import write_text

RATIOS = (0.5, 0.4, 0.3, 0.2)
SCOPES = {"all": [], "backbone": ["net.head.*"]}
LEARNING_RATES = (1e-3, 3e-3, 1e-2)
SETTINGS = {"epochs": 3, "positions": 100, "round_to": 1, "repair_batches": 8, "seed": 0}


def trainer(**options: Any) -> pl.Trainer:
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return pl.Trainer(accelerator="cpu", logger=False, **quiet, **options)


class Resized(Dataset):
    """A split in memory at the network's size, resized as SSD itself would: that takes longer than the network."""

    def __init__(self, source: Any, size: tuple[int, int], *, flips: bool) -> None:
        self.items, self.size, self.flips = [], size, flips
        for image, target in map(source.__getitem__, range(len(source))):
            scale = torch.tensor([size[0] / image.shape[2], size[1] / image.shape[1]] * 2)
            image = F.interpolate(image[None], size[::-1], mode="bilinear")[0]
            self.items.append((image, {**target, "boxes": target["boxes"] * scale}))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        image, target = self.items[index]
        boxes = target["boxes"].clone()
        for axis in (0, 1):
            if self.flips and torch.rand(()) < 0.5:
                image = image.flip(2 - axis)
                boxes[:, [axis, axis + 2]] = self.size[axis] - boxes[:, [axis + 2, axis]]
        return image, {**target, "boxes": boxes}


class Experiment:
    def __init__(self, root: Path, checkpoint: Path) -> None:
        data = VOCDataModule(root, train_split="trainval", val_fraction=0.1, augment=[])
        self.dense = DetectionTask("small_ssd", data.num_classes, checkpoint=str(checkpoint), weight_decay=0.05)
        self.loaders = {}
        for split in ("train", "val", "test"):
            trains = split == "train"
            images = Resized(data.dataset(split), self.dense.net.transform.fixed_size, flips=trains)
            self.loaders[split] = DataLoader(images, 4, shuffle=trains, drop_last=trains, collate_fn=data.collate)
        self.example = next(iter(self.loaders["val"]))[0][:1]

    def images(self) -> Any:
        torch.manual_seed(SETTINGS["seed"])
        return (images for images, _ in self.loaders["train"])

    def by_lasso(self, ratio: float, exclude: list[str]) -> tuple[DetectionTask, np.ndarray]:
        task = copy.deepcopy(self.dense)
        options = {name: SETTINGS[name] for name in ("positions", "round_to")}
        pruner = prunekit.LassoPruner(task, self.example, prune_ratio=ratio, exclude=exclude, **options)
        pruner.prune(self.images(), progress=False)
        return task, pruner.analysis.counts()

    def by_magnitude(self, counts: np.ndarray, exclude: list[str], *, repaired: bool) -> DetectionTask:
        task = copy.deepcopy(self.dense).train()
        analysis = prunekit.trace(task, self.example, exclude=exclude)
        scores = magnitudes(task, analysis)
        weakest = [
            group.first + scores[group.units].argsort()[: group.size - count]
            for group, count in zip(analysis.groups, counts, strict=True)
        ]
        units = np.concatenate(weakest)
        if not repaired:
            analysis.remove(task, units)
            return task
        programs = map(Program.of, itertools.islice(self.images(), SETTINGS["repair_batches"]))
        with Calibration(task, programs) as calibration:
            result = repair(task, analysis, units, calibration)
        analysis.remove(task, units)
        result.write(task)
        return task

    def fine_tuned(self, task: DetectionTask, lr: float) -> DetectionTask:
        task = copy.deepcopy(task).train()
        task.remember(lr=lr)
        torch.manual_seed(SETTINGS["seed"])
        trainer(max_epochs=SETTINGS["epochs"], limit_val_batches=0).fit(task, self.loaders["train"])
        return task

    def score(self, task: DetectionTask, split: str) -> dict[str, float]:
        run = trainer().test if split == "test" else trainer().validate
        [metrics] = run(copy.deepcopy(task), self.loaders[split], verbose=False)
        return {name: round(metrics[f"{split}_{name}"], 4) for name in ("map", "ap50")}

    def macs(self, task: DetectionTask) -> int:
        return prunekit.count(task.net, self.example).macs


def one_row(experiment: Experiment, ratio: float, exclude: list[str], search: dict[str, Any]) -> dict[str, Any]:
    start = time.process_time()
    lasso, counts = experiment.by_lasso(ratio, exclude)
    row: dict[str, Any] = {"lasso_cpu_seconds": round(time.process_time() - start, 1)}
    row["flops_kept"] = round(experiment.macs(lasso) / experiment.macs(experiment.dense), 4)
    magnitude = experiment.by_magnitude(counts, exclude, repaired=False)
    assert experiment.macs(magnitude) == experiment.macs(lasso)
    repaired = experiment.by_magnitude(counts, exclude, repaired=True)
    row["magnitude_repaired"] = {"cut": experiment.score(repaired, "test")}
    for method, task in (("lasso", lasso), ("magnitude", magnitude)):
        if method in search:
            tuned = experiment.fine_tuned(task, search[method]["chosen"])
        else:
            tried = {lr: experiment.fine_tuned(task, lr) for lr in LEARNING_RATES}
            val_map = {lr: experiment.score(model, "val")["map"] for lr, model in tried.items()}
            search[method] = {"val_map": val_map, "chosen": max(val_map, key=val_map.__getitem__)}
            tuned = tried[search[method]["chosen"]]
        row[method] = {"cut": experiment.score(task, "test"), "fine_tuned": experiment.score(tuned, "test")}
    return row


def table(results: dict[str, Any]) -> str:
    columns = {
        "Cut: LASSO": ("lasso", "cut"),
        "Cut: magnitude": ("magnitude", "cut"),
        "Cut: magnitude, repaired": ("magnitude_repaired", "cut"),
        "Fine-tuned: LASSO": ("lasso", "fine_tuned"),
        "Fine-tuned: magnitude": ("magnitude", "fine_tuned"),
    }

    def cells(row: dict[str, Any]) -> list[str]:
        scores = [f"{100 * row[method][stage]['map']:.1f}" for method, stage in columns.values()]
        return [f"{row['flops_kept']:.1%}", *scores]

    rows = [["Dense", "0", "100%", f"{100 * results['dense']['map']:.1f}"]]
    for scope, ratio in itertools.product(reversed(SCOPES), sorted(RATIOS)):
        row = results["rows"].get(f"{scope} {ratio}")
        rows.append([scope.capitalize(), str(ratio), *(cells(row) if row else ["not measured"])])
    return markdown_table(["Layers", "Ratio", "FLOPs kept", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/bccd_ssd/dense.ckpt"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "lasso_ssd.json")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    experiment = Experiment(options.data, options.checkpoint)
    results: dict[str, Any] = {"settings": SETTINGS, "torch": torch.__version__, "learning_rates": {}, "rows": {}}
    if options.output.exists():
        results = json.loads(options.output.read_text())
        if results["settings"] != SETTINGS:
            parser.error(f"{options.output} was made with other settings. Remove it, or give another --output.")
    if "dense" not in results:
        results["dense"] = {"macs": experiment.macs(experiment.dense), **experiment.score(experiment.dense, "test")}
    for ratio, (scope, exclude) in itertools.product(RATIOS, SCOPES.items()):
        name = f"{scope} {ratio}"
        if name not in results["rows"]:
            results["rows"][name] = one_row(experiment, ratio, exclude, results["learning_rates"])
            write_text(options.output, json.dumps(results, indent=1) + "\n")
        print(name, json.dumps(results["rows"][name]), flush=True)
    if options.output == parser.get_default("output"):
        put("lasso.md", "bccd", table(results))


if __name__ == "__main__":
    main()
