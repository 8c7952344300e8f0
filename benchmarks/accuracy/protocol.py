"""From rows to results: search on the validation split with the first seed, then train and test every seed."""

import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from benchmarks.accuracy.meters import latencies_ms
from benchmarks.accuracy.store import Record, Store
from benchmarks.accuracy.training import Method, Run
from prunekit.cost.timing import cpu_name

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_SIDES = ("reference", "Torch-Pruning", "prunekit")


@dataclass(frozen=True)
class Row:
    """One line of a table, and the methods that it chooses from. `side` is reference, Torch-Pruning or prunekit."""

    label: str
    side: str
    keep: float
    methods: list[Method]


def search(store: Store, row: Row, seed: int, rates: Sequence[float] = ()) -> tuple[Run, list[Record]]:
    """The run with the best validation score, and the records of all that were tried.

    The methods are compared at the first of `rates`, or of the problem's, and the best one tries the others. Where
    there are none, it steps from the dense model's rate, downward first, for as long as its score rises. A network that
    starts afresh keeps the dense rate.
    """
    tried, problem = {}, store.problem
    rates = (problem.dense_lr,) if row.methods[0].starts_afresh else rates or problem.rates

    def score(run: Run) -> float:
        tried[repr(run)] = record = store.trained(run)
        return record["val"]

    first = rates[0] if rates else problem.dense_lr
    best = max((Run(method, row.keep, first, seed) for method in row.methods), key=score)
    if rates:
        best = max((replace(best, lr=rate) for rate in rates), key=score)
    else:
        for direction in (-1, 1):
            for rate in RATES[RATES.index(best.lr) :: direction][1:]:
                if score(other := replace(best, lr=rate)) <= score(best):
                    break
                best = other
    return best, list(tried.values())


def measure(
    store: Store,
    rows: list[Row],
    seeds: list[int],
    each: Callable[..., Iterable[Any]] = map,
    rates: Sequence[float] = (),
) -> dict[str, Any]:
    """Everything that the tables need. No test score exists until every choice has been made.

    `each` is `map`, or that of a pool of processes.
    """
    dense = {run.seed: run for run in map(store.dense_run, seeds)}
    list(each(store.trained, dense.values()))  # ahead of the rows, or two processes would train them
    searches = list(each(partial(search, store, seed=seeds[0], rates=rates), rows))
    seeds_by_row = [list(dense) if best.method.kind == "dense" else seeds for best, _ in searches]
    finals = [replace(best, seed=seed) for (best, _), own in zip(searches, seeds_by_row, strict=True) for seed in own]
    records = list(each(store.tested, finals))

    nets = [store.networks(run)["net"] for run in finals]
    for record, latency in zip(records, latencies_ms(store.problem, nets), strict=True):
        record["latency_ms"] = round(latency, 2)

    choice = ("method", "keep", "lr")
    by_row = [[records.pop(0) for _ in own] for own in seeds_by_row]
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
            for row, (_, tried), runs in zip(rows, searches, by_row, strict=True)
        ],
    }


def merged(stored: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`new`, with the other rows of `stored` if both started from the same dense models, which then score alike."""
    if stored["setup"] != new["setup"] or not _score_alike(stored["rows"][0], new["rows"][0]):
        return new
    both = list(zip(stored["rows"][0]["runs"], new["rows"][0]["runs"], strict=False))
    # Only networks that took turns can be compared, and the dense ones took part both times.
    drift = sum(now["latency_ms"] for _, now in both) / sum(old["latency_ms"] for old, _ in both)
    rows = {}
    for row in stored["rows"]:
        runs = [{**run, "latency_ms": round(run["latency_ms"] * drift, 2)} for run in row["runs"]]
        rows[row["keep"], row["label"]] = {**row, "runs": runs}
    for row in new["rows"]:
        key = row["keep"], row["label"]
        old = rows.get(key, row)
        rows[key] = old if len(old["runs"]) > len(row["runs"]) and _score_alike(old, row) else row
    return {**new, "rows": sorted(rows.values(), key=lambda row: (-row["keep"], _SIDES.index(row["side"])))}


def _score_alike(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """On the seeds that both have, which count from 0."""
    both = zip(row["runs"], other["runs"], strict=False)
    return all(one[key] == two[key] for one, two in both for key in ("val", "test"))


def _machine() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("torch", "torch-pruning")},
    }


def prepare_process() -> None:
    torch.set_num_threads(1)  # so that results and times do not depend on the number of jobs
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(f"{package}.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|but have no `val_dataloader`)")


@contextmanager
def mapping_over(jobs: int) -> Iterator[Callable[..., Iterable[Any]]]:
    """A `map` that keeps so many processes busy."""
    if jobs == 1:
        yield map
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), prepare_process) as pool:
        yield pool.map
