"""python -m benchmarks.zoo [zoo | transformers | sequences | fisher | further] [--only NAME ...] [--resume]"""

import argparse
import json
import logging
import sys
import warnings

import torch

from benchmarks.zoo import tables
from benchmarks.zoo.check import by_fisher, by_magnitude, check, with_defaults
from benchmarks.zoo.check_fit import check_fit
from benchmarks.zoo.models import FURTHER, ONE_OF_EACH_FAMILY, ZOO
from benchmarks.zoo.sequence_models import SEQUENCES
from benchmarks.zoo.transformer_models import TRANSFORMERS
from prunekit.utils.files import write_text

SWEEPS = {
    "zoo": (ZOO, by_magnitude),
    "transformers": (TRANSFORMERS, with_defaults),
    "sequences": (SEQUENCES, None),
    "fisher": (ONE_OF_EACH_FAMILY, by_fisher),
    "further": (FURTHER, by_magnitude),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", default="zoo", choices=SWEEPS)
    parser.add_argument("--only", nargs="+", help="run these models alone")
    parser.add_argument("--resume", action="store_true", help="skip the models that are recorded as passed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the time that is recorded is CPU time
    logging.disable(logging.WARNING)
    names, method = SWEEPS[options.sweep]
    path, records = tables.results_path(options.sweep), tables.read(options.sweep)
    for name in options.only or names:
        if options.resume and records.get(name, {}).get("result") == "pass":
            continue
        try:
            records[name] = check(name, method) if method else check_fit(name)
        except Exception as error:
            records[name] = {"model": name, "result": "BROKEN", "note": f"{type(error).__name__}: {error}"[:300]}
        print(*(f"{key}={value}" for key, value in records[name].items()), flush=True)
        write_text(path, "[\n" + ",\n".join(json.dumps(records[name]) for name in names if name in records) + "\n]\n")
    tables.write()
    results = [records[name]["result"] for name in options.only or names]
    print(f"{results.count('pass')} of {len(results)} pass, {results.count('refused')} refused")
    return "BROKEN" in results or (options.sweep != "further" and "refused" in results)


if __name__ == "__main__":
    sys.exit(main())
