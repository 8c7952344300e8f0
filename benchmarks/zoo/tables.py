"""The tables of docs/models.md, from the recorded sweeps."""

import json
from pathlib import Path

from benchmarks.pages import markdown_table, put


def results_path(sweep):
    return Path(__file__).parents[1] / "results" / f"models_{sweep}.json"


def read(sweep):
    path = results_path(sweep)
    return {record["model"]: record for record in json.loads(path.read_text())} if path.exists() else {}


def cells(record):
    if record["result"] != "pass":
        return [f"{record['result']}: {record['note']}".replace("|", "/"), "", ""]
    return [f"{record['macs']:.1%}", record["twin"], f"{record['seconds']:.1f}"]


def write():
    header, fisher = ["Model", "MACs kept", "Twin", "Seconds"], read("fisher")
    zoo = [
        [name, *cells(record), cells(fisher[name])[0] if name in fisher else ""] for name, record in read("zoo").items()
    ]
    put("models.md", "zoo", markdown_table([*header, "MACs kept by Group Fisher"], zoo))
    further = [[name, *cells(record)] for name, record in read("further").items()]
    put("models.md", "further", markdown_table(header, further))
