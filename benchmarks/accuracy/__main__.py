"""Accuracy after pruning, beside Torch-Pruning. Stop it at any time: the same command continues."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.accuracy import plot, protocol, rows, tables
from benchmarks.accuracy.problems import Classifier, Detector
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.workers import mapping_over, prepare_process
from prunekit.errors import PrunekitError
from prunekit.utils.files import write_text

_REPOSITORY = Path(__file__).parents[2]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--only", choices=[*tables.METRICS, "docs"], help="one problem, or only redraw from the JSON")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--fashion-mnist", type=Path, default=Classifier.root, help="the folder of IDX files")
    parser.add_argument("--bccd", type=Path, default=Detector.root, help="BCCD in Pascal VOC layout")
    parser.add_argument("--runs", type=Path, default=_REPOSITORY / "runs/accuracy", help="where finished runs stay")
    parser.add_argument("--results", type=Path, default=_REPOSITORY / "benchmarks/results", help="where the JSON goes")
    parser.add_argument("--page", type=Path, default=_REPOSITORY / "docs/accuracy.md", help="the page to fill")
    options = parser.parse_args(arguments)

    studies = [
        (Classifier(options.fashion_mnist), rows.CLASSIFIER, [0, 1, 2], "--fashion-mnist"),
        (Detector(options.bccd), rows.DETECTOR, [0, 1, 2, 3], "--bccd"),
    ]
    studies = [study for study in studies if options.only in (None, study[0].name)]
    for problem, _, _, option in studies:
        if not problem.root.is_dir():
            parser.error(f"{problem.root} is not a folder. Give {option}, or leave the {problem.name} out with --only.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    if not options.page.is_file():
        parser.error(f"There is no page at {options.page}.")
    try:
        for problem, table, seeds, _ in studies:
            with mapping_over(options.jobs) as each:
                results = protocol.measure(Store(problem, options.runs), table, seeds, each)
            write_text(options.results / f"accuracy_{problem.name}.json", json.dumps(results, indent=1) + "\n")
        files = sorted(options.results.glob("accuracy_*.json"))
        if not files:
            parser.error(f"{options.results} has no results yet. Run without --only docs.")
        all_results = [json.loads(file.read_text(encoding="utf-8")) for file in files]
        tables.fill(options.page, all_results)
        plot.draw(all_results, options.page.with_suffix(".png"))
    except PrunekitError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    prepare_process()
    sys.exit(main())
