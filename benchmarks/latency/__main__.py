"""Prunes models to half their time, times them against the dense ones, and rewrites the table in docs/results.md.

    python -m benchmarks.latency [--only MODEL ...] [--runtime RUNTIME]

Run it on an idle machine. Each case is stored as it ends, beside those that were measured under the same conditions.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.latency.cases import MODELS, halved, measuring
from benchmarks.pages import markdown_table, put
from prunekit.cost.timing import cpu_name, describe
from prunekit.pruning.latency.resource import RUNTIMES
from prunekit.utils.files import write_text

RESULTS = Path(__file__).parents[1] / "results" / "latency.json"
_MEASURED_ONLY = "resnet50"


def table(run: dict[str, Any]) -> str:
    rows, measured = [], []
    for model, runtime in itertools.product(MODELS, RUNTIMES):
        found = run["results"].get(f"{model}/{runtime}")
        if found and model == _MEASURED_ONLY:
            measured.append(f"{found['seconds']:.0f} s in {runtime}")
        elif found:
            kept = [f"{found['ratio']:.3f}", f"{found['low']:.3f} to {found['high']:.3f}"]
            costs = [f"{found['flops']:.0%}", f"{found['seconds']:.0f} s"]
            rows.append([MODELS[model][0], runtime, f"{found['dense_ms']:.1f} ms", *kept, *costs])
    head = ["Model", "Runtime", "Dense", "Time kept", "Spread", "FLOPs kept", "Pruning took"]
    parts = [f"**{run['machine']}.** {run['software']}.", markdown_table(head, rows)]
    if measured:
        parts.append(f"Measuring {MODELS[_MEASURED_ONLY][0]} takes {' and '.join(measured)}.")
    return "\n\n".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--runtime", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    parser.add_argument("--seconds", type=float, default=5, help="for timing each pair of models (5)")
    options = parser.parse_args(argv)
    conditions = {
        "machine": f"{cpu_name()} ({describe(torch.device('cpu'))})",
        "software": ", ".join(f"{name} {version(name)}" for name in RUNTIMES),
    }
    stored = json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}
    run = stored if conditions.items() <= stored.items() else {**conditions, "results": {}}
    for runtime, model in itertools.product(options.runtime, options.only):
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, PRUNEKIT_CACHE=empty):
            found = measuring(model, runtime) if model == _MEASURED_ONLY else halved(model, runtime, options.seconds)
        run["results"][f"{model}/{runtime}"] = found
        print(model, runtime, json.dumps(found), flush=True)
        write_text(RESULTS, json.dumps(run, indent=1) + "\n")
        put("latency", table(run))
    print("\n" + table(run))


if __name__ == "__main__":
    main()
