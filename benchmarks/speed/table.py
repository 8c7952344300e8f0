"""The speed tables of docs/results.md, from the JSON of the runs."""

import json
from pathlib import Path
from typing import Any

from benchmarks import pages
from benchmarks.speed.turns import Result

_RUNTIMES = ("torch", "onnxruntime")
_RIVALS = {"dense": "the dense model", "peer": "Torch-Pruning's", "peer_rounded": "Torch-Pruning's with `round_to=8`"}
ROWS = {
    "control": "A plain step over a plain step: the error of the method",
    "scoring/resnet50": "A scoring step over a plain step: ResNet-50",
    "scoring/mobilenet_v2": "The same: MobileNetV2",
    "scoring/retinanet": "The same: RetinaNet",
    "phase/whole": "The whole pruning phase to 50%, over as many dense steps",
    "phase/after_tracing": "The same without the first turn, which traces and rehearses",
    "after/pruning": "A step after the budget is met, over no callback",
    "after/pruning_32px": "The same at 32 px",
    "wiring": "A plain step with the check for new wiring, over one without",
    "after/distillation": "A step after distillation stops, over no callback",
    "memory/scoring": "Peak memory while scoring, over plain training",
    "memory/first_step": "The same in the first step, which traces and rehearses",
    "memory/batch_1": "The first step at batch 1",
    "memory/bf16_true": "The first step at batch 1 under `bf16-true`",
    "memory/frozen_backbone": "The first step with a frozen, excluded backbone",
    "memory/lasso": "Peak memory of LASSO's calibration, without X'X",
    "memory/repair": "The same: Group Fisher's repair",
    "distillation": "A distillation step, over the same loss written by hand",
    **{
        f"inference/{runtime}/{name}": f"Inference in {runtime}: speed-up over {label}"
        for runtime in _RUNTIMES
        for name, label in _RIVALS.items()
    },
    "inference/onnxruntime/vit": "Inference in onnxruntime: ViT-B's speed-up over the dense model",
    "cut/resnet18": "The automatic cut of width to half the FLOPs, over one dense pass of its samples: ResNet-18",
    "cut/deit_tiny": "The same: a ViT of DeiT-Tiny's size",
    "cut/text": "The same: a text model of DistilBERT's size",
    "cut/resnet18/default": "The cut with the default `cuts`, over that of width alone: ResNet-18",
    "cut/deit_tiny/default": "The same: the ViT",
    "cut/text/default": "The same: the text model",
    "cut/depth": "The cut of 40 residual blocks, over that of 4",
    "cut/sweep": "Three budgets by `sweep`, over one cut",
    "auto/resnet50": "The automatic pruner at half the FLOPs: ResNet-50's speed-up over the dense model",
    "auto/vit": "The same: ViT-S/16",
    "latency": "A budget of half the latency: ResNet-18's speed-up",
}


def table(run: dict[str, Any]) -> str:
    setting = run["setting"]
    rows = [_cells(label, run["results"][key]) for key, label in ROWS.items() if key in run["results"]]
    return (
        f"**{run['machine']}, {setting['precision']}.** Batch {setting['batch']} at {setting['size']} px; a pruning "
        f"phase of {setting['phase_steps']} steps; {run['software']}.\n\n"
        + pages.markdown_table(["Measure", "Ratio", "Spread", "Rounds"], rows)
    )


def _cells(label: str, found: Result) -> list[str]:
    cells = [label + (f" ({found['note']})" if "note" in found else ""), f"{found['ratio']:.3f}x"]
    cells += [f"{found['low']:.3f} to {found['high']:.3f}", str(found["rounds"])] if "low" in found else _once(found)
    return cells


def _once(found: Result) -> list[str]:
    return ["", str(found["rounds"])] if "rounds" in found else ["exact", ""]


def update_page(results: Path) -> None:
    runs = [json.loads(file.read_text()) for file in sorted(results.glob("speed-*.json"))]
    parts = [table(run) for run in runs]
    for device, name, command in (("cpu", "CPU", "python -m benchmarks.speed"), ("cuda", "GPU", "make bench-gpu")):
        if not any(run["setting"]["device"] == device for run in runs):
            parts.append(f"No {name} figure has been measured. `{command}` measures them.")
    pages.put("speed", "\n\n".join(parts))
