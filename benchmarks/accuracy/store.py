"""Finished runs on disk, so that an interrupted benchmark continues where it stopped."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.accuracy.problems import Problem
from benchmarks.accuracy.training import Method, Outcome, Run, train
from prunekit.utils.files import atomic_path, write_text

Record = dict[str, Any]


class Store:
    """One JSON record and one file of networks a run. The record is written last, and marks the run as finished."""

    def __init__(self, problem: Problem, folder: Path) -> None:
        self.problem = problem
        self.folder = folder / problem.name
        self.setup = {name: value for name, value in asdict(problem).items() if name != "root"}

    def dense_run(self, seed: int) -> Run:
        return Run(Method("dense"), 1.0, self.problem.dense_lr, 0 if self.problem.has_one_dense_model else seed)

    def train(self, run: Run, dense: nn.Module | None) -> Outcome:
        return train(self.problem, run, dense)

    def trained(self, run: Run) -> Record:
        """The run's record, with its validation score. It is trained now unless it has been."""
        path = self._path(run, ".json")
        if path.is_file() and self._path(run, ".pt").is_file():
            return json.loads(path.read_text(encoding="utf-8"))
        dense = None if run.method.kind == "dense" else self.networks(self.dense_run(run.seed))["net"]
        outcome = self.train(run, dense)
        with atomic_path(self._path(run, ".pt")) as draft:
            torch.save({"net": outcome.net, "after_cut": outcome.after_cut}, draft)
        record = {**asdict(run), **outcome.figures}
        write_text(path, json.dumps(record))
        print(self.problem.name, json.dumps(record), flush=True)
        return record

    def tested(self, run: Run) -> Record:
        """The record with the test scores added. Only a run that has been chosen comes here, and only once."""
        record = self.trained(run)
        if "test" not in record:
            networks = self.networks(run)
            record |= {key: round(value, 3) for key, value in self.problem.test_figures(networks["net"]).items()}
            cut = networks["after_cut"]
            record["test_after_cut"] = None if cut is None else round(self.problem.score(cut, "test"), 3)
            write_text(self._path(run, ".json"), json.dumps(record))
        return record

    def networks(self, run: Run) -> dict[str, nn.Module]:
        self.trained(run)
        # Whole modules, which is how Torch-Pruning saves what it has cut. `trained` wrote the file.
        return torch.load(self._path(run, ".pt"), weights_only=False)

    def _path(self, run: Run, suffix: str) -> Path:
        digest = hashlib.sha256(json.dumps([self.setup, asdict(run)], sort_keys=True).encode()).hexdigest()
        return self.folder / f"{run.method.kind}-{round(100 * run.keep)}-seed{run.seed}-{digest[:10]}{suffix}"
