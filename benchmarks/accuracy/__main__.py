"""Accuracy after pruning, beside Torch-Pruning. Stop it at any time: the same command continues."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.accuracy import plot, protocol, rows, tables
from benchmarks.accuracy.pretrained import Flowers, FlowersDinov2, ImageNetSample, ImageNetSampleDeiT, ImageNetSampleViT
from benchmarks.accuracy.problems import Detector
from benchmarks.accuracy.protocol import mapping_over, prepare_process
from benchmarks.accuracy.store import Store
from prunekit.errors import PrunekitError
from prunekit.utils.files import write_text

_REPOSITORY = Path(__file__).parents[2]


_FOLDERS = {
    "bccd": (Detector.root, "BCCD in Pascal VOC layout"),
    "flowers": (Flowers.root, "train, val and test image folders"),
    "imagenet_sample": (ImageNetSample.root, "calibration and test images, and labels.csv"),
}
_CASES = [  # the problem, its folder, its rows and how many seeds it has
    (Detector, "bccd", rows.DETECTOR, 4),
    (ImageNetSample, "imagenet_sample", rows.IMAGENET_RESNET18, 1),
    (ImageNetSampleDeiT, "imagenet_sample", rows.IMAGENET_DEIT, 1),
    (ImageNetSampleViT, "imagenet_sample", rows.IMAGENET_VIT, 1),
    (Flowers, "flowers", rows.FLOWERS_RESNET18, 3),
    (FlowersDinov2, "flowers", rows.FLOWERS_DINOV2, 2),
]


def _flag(folder: str) -> str:
    return f"--{folder.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*tables.METRICS, "docs"], help="these cases; docs only redraws")
    parser.add_argument("--rows", nargs="+", default=[""], help="beside dense, only rows whose names hold one of these")
    parser.add_argument("--seeds", type=int, help="at most so many of each case's seeds")
    parser.add_argument("--rates", type=float, nargs="+", default=[], help="learning rates, in place of each case's")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    for folder, (default, holds) in _FOLDERS.items():
        parser.add_argument(_flag(folder), type=Path, default=default, help=holds)
    parser.add_argument("--runs", type=Path, default=_REPOSITORY / "runs/accuracy", help="where finished runs stay")
    parser.add_argument("--results", type=Path, default=_REPOSITORY / "benchmarks/results", help="where the JSON goes")
    parser.add_argument("--page", type=Path, default=_REPOSITORY / "docs/results.md", help="the page to fill")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options, studies = parser.parse_args(arguments), []
    for kind, folder, table, seeds in _CASES:
        if options.only is None or kind.name in options.only:
            if not (root := getattr(options, folder)).is_dir():
                parser.error(f"{root} is not a folder. Give {_flag(folder)}, or leave {kind.name} out with --only.")
            chosen = [row for row in table[1:] if any(part in row.label for part in options.rows)]
            if not chosen:
                parser.error(f"--rows names no row of {kind.name}: {sorted({row.label for row in table})}.")
            studies.append((kind(root), [table[0], *chosen], list(range(seeds))[: options.seeds]))
    if any(value is not None and value <= 0 for value in (options.jobs, options.seeds, *options.rates)):
        parser.error("--jobs and --seeds must be at least 1, and --rates positive.")
    if not options.page.is_file():
        parser.error(f"There is no page at {options.page}.")
    try:
        for problem, table, seeds in studies:
            with mapping_over(options.jobs) as each:
                results = protocol.measure(Store(problem, options.runs), table, seeds, each, options.rates)
            file = options.results / f"accuracy_{problem.name}.json"
            if options.rows != [""] and file.is_file():
                results = protocol.merged(json.loads(file.read_text(encoding="utf-8")), results)
            write_text(file, json.dumps(results, indent=1) + "\n")
        files = sorted(options.results.glob("accuracy_*.json"))
        if not files:
            parser.error(f"{options.results} has no results yet. Run without --only docs.")
        all_results = [json.loads(file.read_text(encoding="utf-8")) for file in files]
        tables.fill(options.page, all_results)
        by_name = {results["problem"]: results for results in all_results}
        drawn = [by_name[name] for name in plot.TITLES if name in by_name] or all_results
        plot.draw(drawn, options.page.with_suffix(".png"))
    except PrunekitError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    prepare_process()
    sys.exit(main())
