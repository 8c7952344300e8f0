"""The rows of both tables, and the methods that each may try on the validation split."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmarks.accuracy.protocol import Row
from benchmarks.accuracy.training import Method


def _peer(importance: str, scope: str = "uniform", **options: Any) -> Method:
    return Method("peer", {"importance": importance, "scope": scope, **options})


def _fisher(**options: Any) -> Method:
    return Method("fisher", {"normalize": "flops", **options})


def _distilled(terms: Mapping[str, float], *methods: Method) -> list[Method]:
    return [replace(method, distill=dict(terms)) for method in methods]


def _reference(label: str, kind: str, keep: float) -> Row:
    return Row(label, "reference", keep, [Method(kind)])


def _rows(side: str, keep: float, methods: Mapping[str, list[Method]]) -> list[Row]:
    return [Row(f"{side} {label}", side, keep, candidates) for label, candidates in methods.items()]


def _classifier_rows(keep: float) -> list[Row]:
    logits, logits_and_features = {"kl": 1.0}, {"kl": 1.0, "layer3_mse": 5.0}
    # At 25% the peer's rounding leaves nothing to hand back, so `widen_early` would repeat the run.
    uniform = [{"widen_early": True}] * (keep == 0.5) + [{}]
    # With round_to=8 the peer reaches 25% at no ratio: it leaves whole each layer that it would empty.
    coarse = [_peer("magnitude", round_to=8, widen_early=True)] * (keep == 0.5)

    def scopes(importance: str) -> list[Method]:
        return [*(_peer(importance, **options) for options in uniform), _peer(importance, "isomorphic")]

    theirs = {
        "magnitude": scopes("magnitude"),
        "Taylor": scopes("taylor"),
        "with distillation": _distilled(
            logits, _peer("magnitude", **uniform[0]), _peer("taylor", **uniform[0]), *coarse
        ),
    }
    repaired, lasso = _fisher(repair=True, end_step=40), Method("lasso", {"samples": 1280})
    ours = {
        "Fisher": [Method("fisher"), _fisher()],
        "Fisher + repair": [repaired],
        "Fisher + distillation": _distilled(logits_and_features, _fisher(), repaired),
        "LASSO": [lasso],
        "LASSO + distillation": _distilled(
            logits_and_features, lasso, Method("lasso", lasso.options | {"round_to": 8})
        ),
    }
    return [
        _reference("narrow from scratch", "scratch", keep),
        *_rows("Torch-Pruning", keep, theirs),
        *_rows("prunekit", keep, ours),
    ]


def _detector_rows(keep: float) -> list[Row]:
    # At a tenth, the features' term is about as large as the task's loss.
    logits, logits_and_features = {"logits_cwd": 1.0}, {"logits_cwd": 1.0, "fpn_mse": 0.1}
    # The peer rounds within each GroupNorm group, so with round_to=8 it could not prune the heads at all.
    taylor, magnitude = (_peer(importance, "global", round_to=1) for importance in ("taylor", "magnitude"))
    theirs = {"alone": [taylor, magnitude], "with distillation": _distilled(logits, taylor)}
    ours = {
        "Fisher": [_fisher(interval=5)],
        "Fisher + distillation": _distilled(logits, _fisher(interval=5)),
        "LASSO + distillation": _distilled(logits_and_features, Method("lasso", {"samples": 40, "positions": 100})),
    }
    return [*_rows("Torch-Pruning", keep, theirs), *_rows("prunekit", keep, ours)]


_DENSE = [_reference("dense", "dense", 1.0), _reference("dense + extra steps", "continued", 1.0)]
CLASSIFIER = [*_DENSE, *_classifier_rows(0.5), *_classifier_rows(0.25)]
DETECTOR = [*_DENSE, *_detector_rows(0.5), *_detector_rows(0.25)]
