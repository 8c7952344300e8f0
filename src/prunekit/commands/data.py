"""`prunekit data`: detect a data set's layout, and summarise it."""

import json
from collections.abc import Sequence
from typing import Any

from prunekit.commands import Parser
from prunekit.data.catalog import Catalog, counted
from prunekit.data.images import image_faults
from prunekit.data.layouts import LAYOUTS, read
from prunekit.errors import escape_controls


def main(argv: Sequence[str]) -> None:
    parser = Parser("data", "Detect a data set's layout, and summarise it with every warning.")
    parser.add_argument("path", help="the data set's folder, one COCO JSON file, or a YOLO data.yaml")
    parser.add_argument("--layout", choices=LAYOUTS, help="read it as this layout")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(argv)
    summary = summarise(read(options.path, options.layout))
    print(json.dumps(summary, indent=2) if options.json else _text(options.path, summary))


def summarise(catalog: Catalog) -> dict[str, Any]:
    counts, has_boxes = catalog.class_counts(), catalog.has_boxes
    faults = image_faults(catalog.samples) if catalog.has_images and catalog.layout != "idx" else []
    return {
        "layout": catalog.layout,
        "images": len(catalog.samples),
        "classes": catalog.classes,
        "boxes": counts if has_boxes else {},
        "labels": {} if has_boxes else counts,
        "background_images": sum(not len(sample.labels) for sample in catalog.samples),
        "splits": {name: len(samples) for name, samples in catalog.splits.items()},
        "warnings": [*catalog.warnings, *faults],
    }


def _text(path: str, summary: dict[str, Any]) -> str:
    layout, counts = LAYOUTS[summary["layout"]], summary["boxes"] or summary["labels"]
    background = f" ({summary['background_images']:,} without objects)" if summary["background_images"] else ""
    splits = ", ".join(f"{name} {count:,}" for name, count in summary["splits"].items())
    lines = [
        f"{path}: {layout.title}, {counted(summary['images'], 'image')}{background}, {counted(len(counts), 'class')}",
        f"splits: {splits or 'none; a seeded split is made for training'}",
        f"data module: prunekit.data.{layout.data_module}",
        "",
        f"{'images' if summary['labels'] else 'boxes':>10}  class",
        *(f"{count:>10,}  {name}" for name, count in counts.items()),
    ]
    if summary["warnings"]:
        lines += ["", *(f"warning: {message}" for message in summary["warnings"])]
    return "\n".join(map(escape_controls, lines))
