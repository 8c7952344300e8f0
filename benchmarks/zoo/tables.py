"""The recorded sweeps, and the tables of those that the results page shows."""

import json
from pathlib import Path

from benchmarks.pages import markdown_table, put

HEADER = ["Model", "MACs kept", "Twin", "Seconds"]


def results_path(sweep):
    return Path(__file__).parents[1] / "results" / f"models_{sweep}.json"


def read(sweep):
    path = results_path(sweep)
    return {record["model"]: record for record in json.loads(path.read_text())} if path.exists() else {}


def cells(record):
    if record["result"] != "pass":
        return [f"{record['result']}: {record['note']}".replace("|", "/"), "", ""]
    return [f"{record['macs']:.1%}", record.get("twin", ""), f"{record['seconds']:.1f}"]


def heads(record):
    return "{} of {}".format(*record["heads"]) if "heads" in record else ""


def write():
    put("zoo", markdown_table(HEADER, [[name, *cells(record)] for name, record in read("zoo").items()]))
    rows = [[name, *cells(record), heads(record)] for name, record in read("transformers").items()]
    put("transformers", markdown_table([*HEADER, "Heads kept"], rows))
    rows = [[name, *cells(record)[::2]] for name, record in read("sequences").items()]
    put("sequences", markdown_table(["Model", "MACs kept", "Seconds"], rows))
