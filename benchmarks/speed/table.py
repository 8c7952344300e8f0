"""The tables of docs/speed.md, from the JSON of the runs."""

import json
from pathlib import Path
from typing import Any

from benchmarks import pages
from benchmarks.speed.turns import Result

_RUNTIMES = ("torch", "onnxruntime")
_RIVALS = {"dense": ("the dense model", 1.7), "peer": ("Torch-Pruning's", 1.0)}
_RIVALS["peer_rounded"] = ("Torch-Pruning's with `round_to=8`", 1.0)
# A label, and the target: a highest ratio, or for a speed-up a lowest.
ROWS: dict[str, tuple[str, float | None]] = {
    "control": ("A plain step over a plain step: the error of the method", None),
    "scoring/resnet50": ("A scoring step over a plain step: ResNet-50", 1.08),
    "scoring/mobilenet_v2": ("The same: MobileNetV2", 1.08),
    "scoring/retinanet": ("The same: RetinaNet", 1.08),
    "phase/whole": ("The whole pruning phase to 50%, over as many dense steps", 0.95),
    "phase/after_tracing": ("The same without the first turn, which traces and rehearses", None),
    "after/pruning": ("A step after the budget is met, over no callback", 1.01),
    "wiring": ("A plain step with the check for new wiring, over one without", 1.02),
    "after/distillation": ("A step after distillation stops, over no callback", 1.01),
    "memory/scoring": ("Peak memory while scoring, over plain training", 1.10),
    "memory/first_step": ("The same in the first step, which traces and rehearses", 1.2),
    "memory/batch_1": ("The first step at batch 1", 1.2),
    "memory/bf16_true": ("The first step at batch 1 under `bf16-true`", 1.2),
    "memory/frozen_backbone": ("The first step with a frozen, excluded backbone", 1.2),
    "memory/lasso": ("Peak memory of LASSO's calibration, without X'X", 1.2),
    "memory/repair": ("The same: Group Fisher's repair", 1.2),
    "distillation": ("A distillation step, over the same loss written by hand", 1.03),
    **{
        f"inference/{runtime}/{name}": (f"Inference in {runtime}: speed-up over {label}", target)
        for runtime in _RUNTIMES
        for name, (label, target) in _RIVALS.items()
    },
    "inference/onnxruntime/vit": ("Inference in onnxruntime: ViT-B's speed-up over the dense model", 1.75),
    "auto/resnet50": ("The automatic pruner at half the FLOPs: ResNet-50's speed-up over the dense model", None),
    "auto/vit": ("The same: ViT-S/16", None),
    "latency": ("A budget of half the latency: ResNet-18's speed-up, which should be 2x", None),
}
_SCORING_ON_GPU = 1.10


def table(run: dict[str, Any]) -> str:
    setting = run["setting"]
    rows = []
    for key, (label, target) in ROWS.items():
        if key in run["results"]:
            on_gpu = key.startswith("scoring/") and setting["device"] == "cuda"
            rows.append(_cells(label, run["results"][key], _SCORING_ON_GPU if on_gpu else target, "inference/" in key))
    return (
        f"**{run['machine']}, {setting['precision']}.** Batch {setting['batch']} at {setting['size']} px; a pruning "
        f"phase of {setting['phase_steps']} steps; {run['software']}.\n\n"
        + pages.markdown_table(["Measure", "Ratio", "Spread", "Rounds", "Target", "Met"], rows)
    )


def _cells(label: str, found: Result, target: float | None, is_speed_up: bool) -> list[str]:
    cells = [label + (f" ({found['note']})" if "note" in found else ""), f"{found['ratio']:.3f}x"]
    cells += [f"{found['low']:.3f} to {found['high']:.3f}", str(found["rounds"])] if "low" in found else ["exact", ""]
    if target is None:
        return cells
    is_met = found["ratio"] >= target if is_speed_up else found["ratio"] <= target
    is_close = "low" in found and found["low"] <= target <= found["high"]
    verdict = ("yes" if is_met else "no") + ", within the spread" * is_close
    return [*cells, f"at {'least' if is_speed_up else 'most'} {target:.2f}x", verdict]


def update_page(results: Path) -> None:
    runs = [json.loads(file.read_text()) for file in sorted(results.glob("speed-*.json"))]
    parts = [table(run) for run in runs]
    for device, name, command in (("cpu", "CPU", "python -m benchmarks.speed"), ("cuda", "GPU", "make bench-gpu")):
        if not any(run["setting"]["device"] == device for run in runs):
            parts.append(f"No {name} figure has been measured. `{command}` measures them.")
    pages.put("speed.md", "speed", "\n\n".join(parts))
