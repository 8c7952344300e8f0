"""Text models after pruning, beside Torch-Pruning. Stop it at any time: the same command continues."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.accuracy import protocol
from benchmarks.accuracy.protocol import Row
from benchmarks.accuracy.text.problems import Sentiment, SentimentInt8, Shakespeare, ShakespeareFit, Text
from benchmarks.accuracy.text.training import TextStore
from benchmarks.accuracy.training import Method
from benchmarks.pages import PAGE, markdown_table, put
from prunekit.utils.files import write_text

_REPOSITORY = Path(__file__).parents[3]


def _peer(importance: str, scope: str, *, whole_embedding: bool = True) -> Method:
    return Method("peer", {"importance": importance, "scope": scope, "whole_embedding": whole_embedding})


def _rows(keep: float, peers: list[Method], suffix: str = "") -> list[Row]:
    return [
        Row("dense", "reference", 1.0, [Method("dense")]),
        Row(f"Torch-Pruning{suffix}", "Torch-Pruning", keep, peers),
        Row(f"prunekit Auto{suffix}", "prunekit", keep, [Method("auto")]),
    ]


_GLOBAL, _NARROW = _peer("taylor", "global"), _peer("taylor", "uniform", whole_embedding=False)
_MAGNITUDE = _peer("magnitude", "uniform")
_PEERS = [_peer("taylor", "uniform"), _GLOBAL, _NARROW, _MAGNITUDE, _peer("magnitude", "global")]
_PEERS += [_peer(importance, "isomorphic", whole_embedding=False) for importance in ("taylor", "magnitude")]
# A fit starts from two of the peer's cuts: the best with a whole embedding, and the best with a narrower one.
CASES: dict[type[Text], list[Row]] = {
    Sentiment: _rows(0.2, _PEERS),
    SentimentInt8: _rows(0.2, [_GLOBAL, _NARROW], " + distillation"),
    Shakespeare: _rows(0.7, _PEERS),
    ShakespeareFit: _rows(0.7, [_MAGNITUDE, _NARROW], " + distillation"),
}
_INT8 = {
    "test_int8": ("accuracy in INT8", "{:.1f}"),
    "speedup_alone": ("speed, one sentence", "{:.1f}x"),
    "speedup_batched": ("speed, a batch of 32", "{:.1f}x"),
}


def table(results: dict[str, Any], metric: str) -> str:
    runs = {row["label"]: row["runs"][0] for row in results["rows"]}
    dense = runs["dense"]
    int8 = {key: column for key, column in _INT8.items() if any(key in run for run in runs.values())}
    columns = {"test": (metric, "{:.1f}"), **int8, "cpu_s": ("CPU s", "{:.0f}")}
    lines = [
        [
            label,
            f"{run['flops'] / dense['flops']:.1%}",
            f"{run['params'] / 1e6:.1f}M",
            *(form.format(run[key]) if key in run else "" for key, (_, form) in columns.items()),
        ]
        for label, run in runs.items()
    ]
    return markdown_table(["row", "FLOPs", "params", *(title for title, _ in columns.values())], lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.text", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of sentiment.csv and shakespeare.txt")
    parser.add_argument("--only", nargs="+", choices=[kind.name for kind in CASES], help="these cases")
    parser.add_argument("--rows", nargs="+", default=[""], help="beside dense, only rows whose names hold one of these")
    parser.add_argument("--rates", type=float, nargs="+", default=[], help="learning rates, in place of each case's")
    parser.add_argument("--runs", type=Path, default=_REPOSITORY / "runs/text", help="where finished runs stay")
    parser.add_argument("--results", type=Path, default=_REPOSITORY / "benchmarks/results", help="where the JSON goes")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to fill")
    options = parser.parse_args(arguments)
    cases = {kind: rows for kind, rows in CASES.items() if options.only is None or kind.name in options.only}
    for kind in cases:
        if not (options.data / kind.file).is_file():
            parser.error(f"{options.data} has no {kind.file}. Give --data, or leave {kind.name} out with --only.")
    for kind, (dense, *others) in cases.items():
        rows = [dense, *(row for row in others if any(part in row.label for part in options.rows))]
        results = protocol.measure(TextStore(kind(options.data), options.runs), rows, [0], rates=options.rates)
        if (file := options.results / f"text_{kind.name}.json").is_file():
            results = protocol.merged(json.loads(file.read_text(encoding="utf-8")), results)
        write_text(file, json.dumps(results, indent=1) + "\n")
        put(kind.name, table(results, kind.metric), options.page)


if __name__ == "__main__":
    protocol.prepare_process()
    main()
