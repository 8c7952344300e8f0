"""YOLOv8n from scratch on BCCD, pruned to half its FLOPs by recipes/prune_yolo.py, and measured by Ultralytics.

    python -m benchmarks.accuracy.yolo --data path/to/bccd [--folder runs/yolo_bccd]

A stage whose weights are in the folder already is not run again. The test split is read only for the final table.
"""

import argparse
import json
import os
import runpy
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import onnxruntime
import pytorch_lightning as pl
import torch
import yaml

import prunekit
from benchmarks.pages import markdown_table, put
from benchmarks.speed.heap import keep_freed_memory
from prunekit.commands.recipes import bundled
from prunekit.cost.timing import Spread, cpu_name

RESULTS = Path(__file__).parents[1] / "results" / "yolo_bccd.json"
CLASSES = ["Platelets", "RBC", "WBC"]
SIZE, DENSE_EPOCHS, PRUNED_EPOCHS = 256, 40, 15
# Many small steps and mild augmentation converge soonest. The images are all 4:3, so `rect` only drops their padding.
OPTIMIZER = {"batch": 4, "nbs": 4, "optimizer": "AdamW", "lr0": 0.002, "momentum": 0.9}
WARMUP = {"warmup_epochs": 1, "warmup_bias_lr": 0.0}
AUGMENTATION = {"mosaic": 0.0, "close_mosaic": 0, "scale": 0.25, "flipud": 0.5, "hsv_s": 0.3, "hsv_v": 0.2}
COMMON = {"imgsz": SIZE, "rect": True, "plots": False, "device": "cpu", "workers": 0, "exist_ok": True}


def convert(voc: Path, folder: Path) -> Path:
    """Write BCCD in YOLO layout, with every eighth image of trainval for validation. Returns its data.yaml."""
    trainval, test = ((voc / f"ImageSets/Main/{split}.txt").read_text().split() for split in ("trainval", "test"))
    val = trainval[::8]
    splits = {"train": [name for name in trainval if name not in val], "val": val, "test": test}
    for split, names in splits.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copyfile(voc / f"JPEGImages/{name}.jpg", images / f"{name}.jpg")
            (labels / f"{name}.txt").write_text("".join(label_rows(voc / f"Annotations/{name}.xml")))
    data = folder / "data.yaml"
    data.write_text(yaml.safe_dump({"names": CLASSES, **{split: f"images/{split}" for split in splits}}))
    return data


def label_rows(annotation: Path) -> Iterator[str]:
    root = ElementTree.parse(annotation).getroot()
    width, height = (float(root.findtext(f"size/{side}")) for side in ("width", "height"))
    for item in root.iter("object"):
        x0, y0, x1, y1 = (float(item.findtext(f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax"))
        if x1 > x0 and y1 > y0:
            box = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height
            yield " ".join([str(CLASSES.index(item.findtext("name"))), *(f"{value:.6f}" for value in box)]) + "\n"


def offline_yolo(config: Path) -> Any:
    """Ultralytics' `YOLO`, with settings of its own in `config`, and kept off the network."""
    (config / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (config / "Ultralytics" / "Arial.ttf").touch()  # it fetches this font even when offline; nothing is plotted
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(config))
    import ultralytics  # reads the environment

    ultralytics.settings.update(sync=False)
    return ultralytics.YOLO


def train(model: Any, data: Path, folder: Path) -> Path:
    def speed_up(trainer: Any) -> None:
        torch.set_num_threads(1)
        trainer.model.to(memory_format=torch.channels_last)

    model.add_callback("on_train_start", speed_up)
    options = {"epochs": DENSE_EPOCHS, "cache": "ram", "val": False, "amp": False, "pretrained": False}
    model.train(data=data, project=folder, name="dense", **options, **OPTIMIZER, **WARMUP, **AUGMENTATION, **COMMON)
    return model.trainer.last


def measure(model: Any, data: Path, folder: Path) -> dict[str, float]:
    cost = prunekit.count(model.model, torch.zeros(1, 3, SIZE, SIZE))
    row = {"flops": cost.flops, "params": cost.params}
    for split in ("val", "test"):
        box = model.val(data=data, split=split, project=folder, **COMMON).box
        row |= {f"{split}_ap50": float(box.map50), f"{split}_map": float(box.map)}
    return row


def milliseconds(files: dict[str, str], rounds: int = 300) -> dict[str, Spread]:
    """CPU time for one image on one thread, in turns. Unlike the wall clock, it leaves out other programs' turns."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {"images": torch.rand(1, 3, SIZE, SIZE).numpy()}
    runs = {name: partial(onnxruntime.InferenceSession(file, options).run, None, feed) for name, file in files.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.process_time()
            run()
            times[name].append(1000 * (time.process_time() - start))
    return {name: Spread.of(values) for name, values in times.items()}


def table(rows: dict[str, dict[str, Any]]) -> str:
    head = ["model", "MFLOPs", "parameters", "AP50", "mAP", "onnxruntime, ms (quartiles)", "speed-up"]
    cells = [
        [
            name,
            f"{row['flops'] / 1e6:.0f}",
            f"{row['params'] / 1e6:.2f} M",
            f"{row['test_ap50']:.3f}",
            f"{row['test_map']:.3f}",
            "{:.1f} ({:.1f} to {:.1f})".format(*row["ms"]),
            f"{rows['dense']['ms'][0] / row['ms'][0]:.2f}x",
        ]
        for name, row in rows.items()
    ]
    return markdown_table(head, cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="BCCD, in Pascal VOC layout")
    parser.add_argument("--folder", type=Path, default=Path("runs/yolo_bccd"))
    options = parser.parse_args()
    folder = options.folder.resolve()
    yolo, data = offline_yolo(folder / "config"), convert(options.data, folder / "bccd")
    keep_freed_memory()
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)

    weights = {name: folder / f"{name}.pt" for name in ("dense", "pruned")}
    if not weights["dense"].exists():
        shutil.copyfile(train(yolo("yolov8n.yaml"), data, folder), weights["dense"])
    if not weights["pruned"].exists():
        pl.seed_everything(0)
        prune_yolo = runpy.run_path(str(bundled()["prune_yolo.py"]))["prune_yolo"]
        prune_yolo(weights["dense"], weights["pruned"], keep=0.5, epochs=PRUNED_EPOCHS)

    rows: dict[str, dict[str, Any]] = {name: measure(yolo(file), data, folder) for name, file in weights.items()}
    exported = {name: yolo(file).export(format="onnx", simplify=False) for name, file in weights.items()}
    for name, spread in milliseconds(exported).items():
        rows[name]["ms"] = list(spread)
    setting = {"cpu": cpu_name(), "torch": torch.__version__, "onnxruntime": onnxruntime.__version__}
    RESULTS.write_text(json.dumps(setting | rows, indent=1) + "\n")
    put("yolo", table(rows))
    print(table(rows))


if __name__ == "__main__":
    main()
