"""How reading annotations scales, and how it compares with pycocotools.

    python benchmarks/reading.py [--voc path/to/bccd] [--boxes 850000] [--repeats 3]

Without --voc, a generated set of BCCD's size stands in. Times are CPU seconds, the best of the repeats. Each COCO
read has a process of its own, whose peak resident memory is taken less what it held before the read.
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pycocotools.coco import COCO

from prunekit.data import read, write_shapes

BOXES_PER_IMAGE = 7.2  # as in COCO's train2017


def copies(source: Path, target: Path, times: int) -> Path:
    """The VOC folder with each image and annotation there `times` times, under new names."""
    for folder in ("Annotations", "JPEGImages"):
        (target / folder).mkdir(parents=True)
        for file in (source / folder).iterdir():
            for copy in range(times):
                shutil.copyfile(file, target / folder / f"{copy}_{file.name}")
    return target


def voc_scaling(source: Path, scratch: Path, repeats: int) -> dict[str, float]:
    roots = {times: copies(source, scratch / f"voc{times}", times) for times in (1, 10)}
    best = dict.fromkeys(roots, float("inf"))
    for _ in range(repeats):
        for times, root in roots.items():
            start = time.process_time()
            images = len(read(root).samples)
            best[times] = min(best[times], time.process_time() - start)
    return {"images_x10": images, "seconds_x1": best[1], "seconds_x10": best[10], "ratio": best[10] / best[1]}


def write_coco(root: Path, boxes: int) -> None:
    """Boxes without outlines, which would add the same parsing to both readers and flatter the ratio."""
    rng, count = random.Random(0), round(boxes / BOXES_PER_IMAGE)
    images = [{"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480} for i in range(count)]
    annotations = []
    for number in range(boxes):
        box = [round(rng.uniform(1, limit), 2) for limit in (320, 240, 320, 240)]
        entry = {"id": number, "image_id": rng.randrange(count), "category_id": rng.randint(1, 80)}
        annotations.append({**entry, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": i, "name": f"class {i}"} for i in range(1, 81)]
    (root / "train2017").mkdir(parents=True)
    for image in images:
        # The reader finds every image, but opens none whose size is stated.
        (root / "train2017" / image["file_name"]).touch()
    with (root / "instances_train2017.json").open("w") as file:
        file.write(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def measure(reader: str, path: str) -> None:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)

    before, start = peak(), time.process_time()
    result = COCO(path) if reader == "pycocotools" else read(path)
    figures = {"seconds": time.process_time() - start, "peak_mib": peak() - before}
    boxes = len(result.anns) if reader == "pycocotools" else sum(result.class_counts().values())
    print(json.dumps({**figures, "boxes": boxes}))


def in_new_process(*arguments: object) -> str:
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def coco_comparison(scratch: Path, boxes: int, repeats: int) -> dict[str, object]:
    # A child inherits its parent's peak memory, so the parent must stay small.
    in_new_process("--write", scratch / "coco", "--boxes", boxes)
    runs: dict[str, list[dict[str, float]]] = {"prunekit": [], "pycocotools": []}
    for _ in range(repeats):
        for reader, own in runs.items():
            output = in_new_process("--measure", reader, scratch / "coco" / "instances_train2017.json")
            own.append(json.loads(output.splitlines()[-1]))
    ours, theirs = ({key: min(run[key] for run in own) for key in own[0]} for own in runs.values())
    ratios = {"time_ratio": ours["seconds"] / theirs["seconds"], "memory_ratio": ours["peak_mib"] / theirs["peak_mib"]}
    return {"prunekit": ours, "pycocotools": theirs, **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--voc", type=Path, help="a folder with Annotations and JPEGImages")
    parser.add_argument("--boxes", type=int, default=850_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_coco(options.write, options.boxes)
    if options.measure:
        return measure(*options.measure)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        coco = coco_comparison(scratch, options.boxes, options.repeats)
        source = options.voc or write_shapes(scratch / "shapes", train=364, val=0, test=0)
        voc = voc_scaling(source, scratch, options.repeats)
    print(json.dumps({"cores": os.cpu_count(), "voc": voc, "coco": coco}, indent=2))


if __name__ == "__main__":
    main()
