"""From rows to results: search on the validation split with the first seed, then train and test every seed."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy.meters import latencies_ms
from benchmarks.accuracy.store import Record, Store
from benchmarks.accuracy.training import Method, Run
from prunekit.errors import ConfigError


@dataclass(frozen=True)
class Row:
    """One line of a table. `side` is reference, Torch-Pruning or prunekit.

    Every method is tried at the first learning rate, and the best of them at the others.
    """

    label: str
    side: str
    keep: float
    methods: list[Method]
    rates: tuple[float, ...]


def search(store: Store, row: Row, seed: int) -> tuple[Run, list[Record]]:
    """The run with the best validation score, and the records of all that were tried."""
    runs = [Run(method, row.keep, row.rates[0], seed) for method in row.methods]
    method = max(runs, key=lambda run: store.trained(run)["val"]).method
    runs += [Run(method, row.keep, rate, seed) for rate in row.rates[1:]]
    return max(runs, key=lambda run: store.trained(run)["val"]), [store.trained(run) for run in runs]


def measure(store: Store, rows: list[Row], seeds: list[int], *, finished_only: bool = False) -> dict[str, Any]:
    """Everything that the tables need. No test score exists until every choice has been made.

    With `finished_only`, the rows and seeds that have not been started are left out.
    """
    if finished_only:
        rows = [row for row in rows if store.has(Run(row.methods[0], row.keep, row.rates[0], seeds[0]))]
        if not rows:
            raise ConfigError(f"{store.folder} has no finished run. Run without --finished-only.")
    searches = [search(store, row, seeds[0]) for row in rows]
    finals = [[Run(best.method, best.keep, best.lr, seed) for seed in seeds] for best, _ in searches]
    if finished_only:
        finals = [[run for run in runs if store.has(run)] for runs in finals]
    records = [[store.tested(run) for run in runs] for runs in finals]

    nets = [store.networks(run)["net"] for runs in finals for run in runs]
    for record, latency in zip((r for runs in records for r in runs), latencies_ms(store.problem, nets), strict=True):
        record["latency_ms"] = round(latency, 2)

    choice = ("method", "keep", "lr")
    return {
        "problem": store.problem.name,
        "setup": store.setup,
        "machine": _machine(),
        "rows": [
            {
                "label": row.label,
                "side": row.side,
                **{key: runs[0][key] for key in choice},
                "tried": [{key: trial[key] for key in ("method", "lr", "val")} for trial in tried],
                "runs": [{key: value for key, value in run.items() if key not in choice} for run in runs],
            }
            for row, (_, tried), runs in zip(rows, searches, records, strict=True)
        ],
    }


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("torch", "torch-pruning")},
    }
