"""The rows of both tables, and what each is allowed to try on the validation split."""

from collections.abc import Mapping
from typing import Any

from benchmarks.accuracy.problems import Classifier, Detector
from benchmarks.accuracy.protocol import Row
from benchmarks.accuracy.training import Method

_LOGITS = {"kl": 1.0}
_LOGITS_AND_FEATURES = {"kl": 1.0, "layer3_mse": 5.0}
_SCOPES = ("uniform", "isomorphic", "global")


def _peer(importance: str, scope: str = "uniform", distill: Mapping[str, float] = {}, **options: Any) -> Method:
    return Method("peer", {"importance": importance, "scope": scope, **options}, dict(distill))


def _fisher(distill: Mapping[str, float] = {}, **options: Any) -> Method:
    return Method("fisher", {"normalize": "flops", **options}, dict(distill))


def _reference(label: str, kind: str, keep: float, *rates: float) -> Row:
    return Row(label, "reference", keep, [Method(kind)], rates)


def _theirs(label: str, keep: float, methods: list[Method], *rates: float) -> Row:
    return Row(f"Torch-Pruning {label}", "Torch-Pruning", keep, methods, rates)


def _ours(label: str, keep: float, methods: list[Method], *rates: float) -> Row:
    return Row(f"prunekit {label}", "prunekit", keep, methods, rates)


# Where one of prunekit's rows has a single learning rate, it is the one that the peer's search found for that case.
CLASSIFIER = [
    _reference("dense", "dense", 1.0, Classifier.dense_lr),
    _reference("dense + extra steps", "continued", 1.0, 1e-3, 3e-3),
    _reference("narrow from scratch", "scratch", 0.5, Classifier.dense_lr),
    _theirs("magnitude", 0.5, [_peer("magnitude"), _peer("magnitude", widen_early=True)], 3e-3, 1e-2),
    _theirs("Taylor", 0.5, [_peer("taylor", widen_early=True)], 3e-3, 1e-2),
    _theirs(
        "magnitude + distillation",
        0.5,
        [_peer("magnitude", distill=_LOGITS), _peer("magnitude", distill=_LOGITS, widen_early=True)],
        3e-3,
        1e-2,
    ),
    _ours("Fisher", 0.5, [Method("fisher"), _fisher()], 3e-3),
    _ours("Fisher + repair", 0.5, [_fisher(repair=True)], 3e-3),
    _ours("Fisher + distillation", 0.5, [_fisher(_LOGITS), _fisher(_LOGITS_AND_FEATURES)], 3e-3, 1e-2),
    _ours("LASSO", 0.5, [Method("lasso")], 3e-3),
    _ours("LASSO + distillation", 0.5, [Method("lasso", distill=_LOGITS_AND_FEATURES)], 1e-2),
    _reference("narrow from scratch", "scratch", 0.25, Classifier.dense_lr),
    _theirs("magnitude", 0.25, [_peer("magnitude", scope) for scope in _SCOPES], 3e-3, 1e-2, 3e-2),
    _theirs("Taylor", 0.25, [_peer("taylor", scope) for scope in _SCOPES], 3e-3, 1e-2, 3e-2),
    _theirs(
        "magnitude + distillation",
        0.25,
        [_peer("magnitude", distill=_LOGITS), _peer("magnitude", distill={"kl_tau1": 1.0})],
        1e-2,
        3e-3,
    ),
    _ours("Fisher", 0.25, [Method("fisher"), _fisher(), _fisher(end_step=40, interval=2)], 1e-2),
    _ours("Fisher + repair", 0.25, [_fisher(repair=True)], 1e-2),
    _ours("Fisher + distillation", 0.25, [_fisher(_LOGITS_AND_FEATURES)], 1e-2),
    _ours("LASSO", 0.25, [Method("lasso")], 1e-2),
    _ours("LASSO + distillation", 0.25, [Method("lasso", distill=_LOGITS_AND_FEATURES)], 1e-2),
]

# The peer does not round here: it rounds within each GroupNorm group, so with 8 it could not prune the heads at all.
_DETECTOR_PEERS = [
    _peer("taylor", "global", round_to=1),
    _peer("magnitude", "global", round_to=1),
    _peer("magnitude", "uniform", round_to=1),
    _peer("magnitude", "isomorphic", {"logits_cwd": 1.0}, round_to=1),
]

# The peer's search is at 25%, where the methods differ most. The first of its list won.
DETECTOR = [
    _reference("dense", "dense", 1.0, Detector.dense_lr),
    _reference("dense + extra steps", "continued", 1.0, Detector.dense_lr),
    _theirs("Taylor", 0.5, _DETECTOR_PEERS[:1], Detector.dense_lr),
    _ours("Fisher", 0.5, [_fisher(interval=5)], Detector.dense_lr),
    _theirs("Taylor", 0.25, _DETECTOR_PEERS, Detector.dense_lr),
    _ours("Fisher", 0.25, [_fisher(interval=5)], Detector.dense_lr),
]
