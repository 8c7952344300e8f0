"""The README's example, beside a dense model with the same steps and a budget in FLOPs. It fills docs/results.md.

    python -m benchmarks.accuracy.bccd --data path/to/bccd [--folder runs/bccd]

Run it on an idle machine. A fit whose checkpoint is in the folder already is not run again.
"""

import argparse
import json
import os
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import yaml

import prunekit
from benchmarks.pages import markdown_table, put
from benchmarks.sessions import timed_session
from prunekit import cli
from prunekit.commands.recipes import bundled
from prunekit.commands.shared.loading import load
from prunekit.cost.timing import cpu_name
from prunekit.data import VOCDataModule
from prunekit.tasks.metrics import mean_average_precision
from prunekit.utils.files import write_text

RESULTS = Path(__file__).parents[1] / "results" / "bccd_retinanet.json"
DENSE, PRUNED = "bccd_retinanet", "bccd_retinanet_auto"
FLOPS_KEEP = 0.25  # about what the budget in time comes to
LABELS = {
    DENSE: "Dense, 8 epochs",
    "continued": "Dense, 4 more epochs",
    PRUNED: "Pruned by the recipe, 4 more epochs",
    "int8": "The same, in INT8",
    "flops": f"Pruned to {FLOPS_KEEP:.0%} of the FLOPs instead",
}
_OUTPUTS = ["boxes", "scores", "labels"]
_ROUNDS = 3  # over the test images


def run(*arguments: object) -> None:
    if status := cli.main([str(argument) for argument in arguments]):
        raise SystemExit(status)


def checkpoint(name: str) -> Path:
    return Path("runs", name, "dense.ckpt" if name == DENSE else "pruned.ckpt")


def fit(name: str, data: Path) -> None:
    """The two recipes run as they stand. The other rows change the second one's callbacks alone."""
    source = bundled()[f"{DENSE if name == DENSE else PRUNED}.yaml"]
    recipe = yaml.safe_load(source.read_text(encoding="utf-8").replace(PRUNED, name))
    callbacks = recipe["trainer"]["callbacks"]
    if name == "continued":
        del callbacks[:-1]
    elif name == "flops":
        callbacks[0]["init_args"] = {"keep": FLOPS_KEEP}
    write_text(f"{name}.yaml", yaml.safe_dump(recipe))
    if not Path(f"{name}.onnx").exists():
        if not checkpoint(name).exists():
            run("fit", "-c", f"{name}.yaml", "--data.root", data)
        run("export", "--ckpt_path", checkpoint(name), "--output", f"{name}.onnx")


def in_onnxruntime(file: str) -> Callable[[torch.Tensor], dict[str, torch.Tensor]]:
    session = timed_session(file)
    return lambda image: dict(
        zip(_OUTPUTS, map(torch.from_numpy, session.run(_OUTPUTS, {"image": image.numpy()})), strict=True)
    )


def score(detect: Callable[..., dict[str, torch.Tensor]], samples: list[Any]) -> dict[str, float]:
    found = [detect(image) for image, _ in samples]
    objects = [{key: values[each["labels"] > 0] for key, values in each.items()} for each in found]
    return mean_average_precision(objects, [target for _, target in samples])


@torch.no_grad()
def speeds(runs: dict[str, Callable[..., object]], images: list[torch.Tensor]) -> dict[str, dict[str, float]]:
    """All take turns on each image. A speed-up is the median, over the turns, of the dense model's time over one's."""
    turns = [
        {name: timeit.timeit(partial(detect, image), number=1) for name, detect in runs.items()}
        for image in images * _ROUNDS
    ]
    return {
        name: {
            "ms": 1000 * statistics.median(turn[name] for turn in turns),
            "speed_up": statistics.median(turn["continued"] / turn[name] for turn in turns),
        }
        for name in runs
    }


def measure(data: Path) -> dict[str, dict[str, Any]]:
    splits = VOCDataModule(str(data), train_split="trainval", val_fraction=0.1, augment=())
    val, test = (list(splits.dataset(split)) for split in ("val", "test"))
    images = [image for image, _ in test]
    files = {name: in_onnxruntime(f"{name}.onnx") for name in LABELS}
    nets = {name: load(checkpoint=checkpoint(name)).network for name in LABELS if name != "int8"}
    in_torch = speeds({name: lambda image, net=net: net([image]) for name, net in nets.items()}, images)
    rows = {}
    for name, speed in speeds(files, images).items():
        cost = prunekit.count(nets.get(name, nets[PRUNED]), images[:1])
        rows[name] = {
            "val": score(files[name], val),
            "test": score(files[name], test),
            "flops": cost.flops,
            "bytes": Path(f"{name}.onnx").stat().st_size,
            "torch": in_torch.get(name),
            "onnxruntime": speed,
        }
    return rows


def table(results: dict[str, Any]) -> str:
    head = ["Model", "mAP", "AP50", "Validation mAP", "GFLOPs", "ONNX file", "torch", "onnxruntime"]
    cells = [
        [
            LABELS[name],
            *(f"{100 * value:.1f}" for value in (row["test"]["map"], row["test"]["ap50"], row["val"]["map"])),
            f"{row['flops'] / 1e9:.2f}",
            f"{row['bytes'] / 1e6:.1f} MB",
            *("{ms:.1f} ms, {speed_up:.2f}x".format(**row[key]) if row[key] else "" for key in head[-2:]),
        ]
        for name, row in results["rows"].items()
    ]
    return f"{markdown_table(head, cells)}\n\n{results['machine']}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="BCCD, in Pascal VOC layout")
    parser.add_argument("--folder", type=Path, default=Path("runs/bccd"))
    options = parser.parse_args()
    data = options.data.resolve()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)  # the recipes' paths are relative
    for name in (name for name in LABELS if name != "int8"):
        fit(name, data)
    if not Path("int8.onnx").exists():
        run("export", "--ckpt_path", checkpoint(PRUNED), "--output", "int8.onnx", "--int8")
    software = f"torch {torch.__version__.split('+')[0]}, onnxruntime {onnxruntime.__version__}"
    results = {"machine": f"{cpu_name()}, {torch.get_num_threads()} threads; {software}", "rows": measure(data)}
    write_text(RESULTS, json.dumps(results, indent=1) + "\n")
    put("bccd", table(results))
    print(table(results))


if __name__ == "__main__":
    main()
