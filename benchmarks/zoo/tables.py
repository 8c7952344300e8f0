"""The tables of docs/models.md, from the recorded sweeps."""

import json
from pathlib import Path

from benchmarks.pages import markdown_table, put

TITLES = {"zoo": "Model", "transformers": "Model", "fisher": "Under Group Fisher", "further": "Further model"}


def results_path(sweep):
    return Path(__file__).parents[1] / "results" / f"models_{sweep}.json"


def read(sweep):
    path = results_path(sweep)
    return {record["model"]: record for record in json.loads(path.read_text())} if path.exists() else {}


def cells(record):
    if record["result"] != "pass":
        return [f"{record['result']}: {record['note']}".replace("|", "/"), "", ""]
    return [f"{record['macs']:.1%}", record["twin"], f"{record['seconds']:.1f}"]


def heads(record):
    return "{} of {}".format(*record["heads"]) if "heads" in record else ""


def write():
    for sweep, title in TITLES.items():
        header = [title, "MACs kept", "Twin", "Seconds", *["Heads kept"] * (sweep == "transformers")]
        if rows := [[name, *cells(record), heads(record)][: len(header)] for name, record in read(sweep).items()]:
            put("models.md", sweep, markdown_table(header, rows))
