"""Measures what pruning and distillation cost, and how fast the pruned model runs, and rewrites docs/results.md.

    python -m benchmarks.speed [--device cuda] [--only NAME ...]

Run it on an idle machine. An interrupted run continues where it stopped; a finished one replaces the last results.
"""

import argparse
import gc
import json
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed import cut, inference, memory, one_line, training
from benchmarks.speed.heap import keep_freed_memory
from benchmarks.speed.setting import SETTINGS, Setting
from benchmarks.speed.table import table, update_page
from benchmarks.speed.turns import Result, pooled
from prunekit.cost.timing import cpu_name, describe
from prunekit.utils.files import write_text

RESULTS = Path(__file__).parents[1] / "results"
MEASUREMENTS: dict[str, Callable[[Setting], dict[str, Result]]] = {
    "control": partial(pooled, training.control, "mobilenet_v2", 50),
    "scoring_resnet50": partial(pooled, training.scoring, "resnet50", 30),
    "scoring_mobilenet_v2": partial(pooled, training.scoring, "mobilenet_v2", 50),
    "scoring_retinanet": partial(pooled, training.scoring, "retinanet", 30),
    "phase": training.pruning_phase,
    "after_pruning": partial(pooled, training.after_pruning, "mobilenet_v2", 50),
    "after_pruning_32px": partial(pooled, training.after_pruning_small_images, "mobilenet_v2", 20),
    "after_distillation": partial(pooled, training.after_distillation, "mobilenet_v2", 50),
    "wiring": training.wiring_check,
    "memory": memory.peak_memory,
    "memory_first_step": memory.hard_first_steps,
    "memory_calibration": memory.calibration,
    "distillation": partial(pooled, training.distillation, "resnet18", 50),
    "inference": inference.inference,
    "inference_vit": inference.transformer,
    "cut_resnet18": partial(cut.over_a_pass, model="resnet18"),
    "cut_deit_tiny": partial(cut.over_a_pass, model="deit_tiny"),
    "cut_text": partial(cut.over_a_pass, model="text"),
    "cut_depth": cut.depth,
    "cut_sweep": cut.three_budgets,
    "auto_resnet50": partial(one_line.automatic, model="resnet50"),
    "auto_vit": partial(one_line.automatic, model="vit"),
    "latency": partial(one_line.latency, model="resnet18"),
}
_GPU_FP32_ONLY = ("auto_resnet50", "auto_vit", "latency")


def default_names(setting: Setting) -> list[str]:
    has_all = (setting.device, setting.precision) == ("cuda", "fp32")
    return [name for name in MEASUREMENTS if has_all or name not in _GPU_FP32_ONLY]


def conditions(setting: Setting) -> dict[str, Any]:
    machine = describe(torch.device(setting.device))
    if setting.device == "cpu":
        machine = f"{cpu_name()} ({machine})"
    packages = ("torch", "pytorch-lightning", "torch-pruning")
    software = [f"{name} {version(name)}" for name in packages] + [f"onnxruntime {inference.onnxruntime.__version__}"]
    return {"version": 1, "setting": asdict(setting), "machine": machine, "software": ", ".join(software)}


def _same_run(path: Path, wanted: dict[str, Any]) -> dict[str, Any] | None:
    stored = json.loads(path.read_text()) if path.exists() else {}
    return stored if wanted.items() <= stored.items() else None


def measure(setting: Setting, names: Sequence[str], work: Path, results: Path) -> dict[str, Any]:
    """Results under other conditions are neither continued nor merged."""
    wanted, progress, final = conditions(setting), work / f"unfinished-{setting.name}.json", f"{setting.name}.json"
    run = _same_run(progress, wanted) or {**wanted, "took": {}, "results": {}}
    for name in names:
        if name not in run["took"]:
            start = time.perf_counter()
            run["results"] |= (found := MEASUREMENTS[name](setting))
            run["took"][name] = round(time.perf_counter() - start, 1)
            write_text(progress, json.dumps(run))
            ratios = ", ".join(f"{key} {value['ratio']:.3f}x" for key, value in found.items())
            print(f"{run['took'][name]:6.1f} s  {ratios}", flush=True)
            gc.collect()
    if earlier := _same_run(results / final, wanted):
        run |= {part: earlier[part] | run[part] for part in ("took", "results")}
    write_text(results / final, json.dumps(run, indent=1) + "\n")
    progress.unlink()
    return run


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=SETTINGS, default="cpu", help="cuda measures in fp32 and in bf16")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, metavar="NAME", help=", ".join(MEASUREMENTS))
    parser.add_argument(
        "--tiny", action="store_true", help="try the benchmark on toy models; the docs stay as they are"
    )
    parser.add_argument("--table", action="store_true", help="only rewrite the docs from the stored results")
    parser.add_argument("--work", type=Path, default=Path("runs/speed"), help="for unfinished and tiny runs")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA device, and torch sees none")
    for setting in () if options.table else SETTINGS[options.device]:
        setting, work = (setting.shrunk(), options.work / "tiny") if options.tiny else (setting, options.work)
        names = options.only or default_names(setting)
        print("\n" + table(measure(setting, names, work, work if options.tiny else RESULTS)))
    if not options.tiny:
        update_page(RESULTS)


if __name__ == "__main__":
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r".*lightning.*")
    keep_freed_memory()
    main()
