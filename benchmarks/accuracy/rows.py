"""The rows of every table, and the methods that each may try on the validation split."""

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


_PAIR = {"Auto + distillation": [Method("auto")]}
_SCOPES = ("uniform", "global", "isomorphic")


def _detector_rows(keep: float) -> list[Row]:
    # At a tenth, the features' term is about as large as the task's loss.
    logits, logits_and_features = {"logits_cwd": 1.0}, {"logits_cwd": 1.0, "fpn_mse": 0.1}
    # The peer rounds within each GroupNorm group, so with round_to=8 it could not prune the heads at all.
    taylor, magnitude = (_peer(importance, "global", round_to=1) for importance in ("taylor", "magnitude"))
    theirs = {"alone": [taylor, magnitude], "with distillation": _distilled(logits, taylor)}
    ours = {
        **_PAIR,
        "Fisher": [_fisher(interval=5)],
        "LASSO + distillation": _distilled(logits_and_features, Method("lasso", {"samples": 40, "positions": 100})),
    }
    return [*_rows("Torch-Pruning", keep, theirs), *_rows("prunekit", keep, ours)]


def _peers(*, is_transformer: bool) -> list[Method]:
    """Every scope. A transformer may also keep its embedding; BatchNorm's statistics are measured again."""
    if is_transformer:
        return [*(_peer("taylor", scope) for scope in ("uniform", "isomorphic")), _peer("taylor", whole_embedding=True)]
    return [_peer("taylor", scope, recalibrate=True) for scope in _SCOPES]


def _flowers_rows(keep: float, *, is_transformer: bool = False) -> list[Row]:
    logits = {"kl": 1.0}
    peers = _peers(is_transformer=False)
    if is_transformer:  # the peer breaks DINOv2's classifier, which reads the embedding twice, when it narrows that
        peers = [_peer("taylor", scope, whole_embedding=True) for scope in _SCOPES]
    theirs = {"with distillation": _distilled(logits, *peers)}
    ours = {**_PAIR, "LASSO + distillation": _distilled(logits, Method("lasso", {"samples": 512, "positions": 25}))}
    rows = [*_rows("Torch-Pruning", keep, theirs), *_rows("prunekit", keep, ours)]
    return rows if is_transformer else [*rows, *_resolution_rows(keep, "Auto + distillation")]


def _untrained_rows(keep: float, *, is_transformer: bool = False) -> list[Row]:
    ours = {"Auto": [Method("auto")], **({} if is_transformer else {"LASSO": [Method("lasso", {"positions": 25})]})}
    theirs = {"Taylor": _peers(is_transformer=is_transformer)}
    rows = [*_rows("Torch-Pruning", keep, theirs), *_rows("prunekit", keep, ours)]
    return rows if is_transformer else [*rows, *_resolution_rows(keep, "Auto")]


def _resolution_rows(keep: float, label: str) -> list[Row]:
    """A smaller image is the baseline that any pruning of a CNN must beat."""
    every_kind = Method("auto", {"cuts": ["width", "depth", "tokens", "resolution"]})
    ours = _rows("prunekit", keep, {f"{label}, with resolution": [every_kind]})
    return [*ours, _reference("a lower resolution alone", "resized", keep)]


_DENSE = [_reference("dense", "dense", 1.0), _reference("dense + extra steps", "continued", 1.0)]
DETECTOR = [*_DENSE, *_detector_rows(0.5), *_detector_rows(0.25)]
FLOWERS_RESNET18 = [*_DENSE, *_flowers_rows(0.5), *_flowers_rows(0.25)]
FLOWERS_DINOV2 = [*_DENSE, *_flowers_rows(0.5, is_transformer=True)]
IMAGENET_RESNET18 = [_DENSE[0], *_untrained_rows(0.7), *_untrained_rows(0.5)]
IMAGENET_VIT = [_DENSE[0], *_untrained_rows(0.7, is_transformer=True)]
IMAGENET_DEIT = [_DENSE[0], *_untrained_rows(0.5, is_transformer=True)]
