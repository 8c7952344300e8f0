"""The boxes, image size and labels that some losses take, and the images that a torchvision teacher sees."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from prunekit.distill.intercept import intercept
from prunekit.distill.terms import Term, as_tap
from prunekit.distill.values import detached_copy
from prunekit.errors import ConfigError
from prunekit.utils.hooks import wrap_method

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_FOUND_IN_THE_STEP = ("boxes", "image_size", "labels")


class DetectorInputs:
    """What the transform of a torchvision detector made of this step's images and boxes, while `active`."""

    def __init__(self, student: nn.Module) -> None:
        self.student = student
        self.active = False
        self.results: list[tuple[Any, Any]] = []
        self._reused = 0

    def attach(self, undo: ExitStack, teacher: nn.Module | None) -> None:
        """With a `teacher`, also give it the student's resized images: in eval it would not draw the same size."""
        ours = _transforms(self.student)
        for transform in ours:
            undo.enter_context(intercept(self.student, transform, lambda _: None, self._keep))
        theirs = [] if teacher is None else _transforms(teacher)
        if len(ours) == len(theirs) == 1 and _resize_alike(ours[0], theirs[0]):
            undo.callback(wrap_method(theirs[0], "forward", self._reuse))

    def clear(self) -> None:
        self.results, self._reused = [], 0

    def _keep(self, output: tuple[Any, Any]) -> None:
        if self.active:
            self.results.append(output)

    def _reuse(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._reused >= len(self.results):
            return forward(*args, **kwargs)
        self._reused += 1
        return detached_copy(self.results[self._reused - 1])


def _transforms(network: nn.Module) -> list[nn.Module]:
    # Nothing can be a torchvision detector unless its module has been imported, which takes seconds.
    home = sys.modules.get("torchvision.models.detection.transform")
    return [module for module in network.modules() if home and isinstance(module, home.GeneralizedRCNNTransform)]


def _resize_alike(ours: Any, theirs: Any) -> bool:
    def agree(*names: str) -> bool:
        return all(repr(getattr(ours, name)) == repr(getattr(theirs, name)) for name in names)

    same_size = agree("min_size", "max_size", "fixed_size")
    alike = type(ours) is type(theirs) and agree("image_mean", "image_std", "size_divisible")
    return alike and (same_size or len(ours.min_size) > 1)


def needed_targets(term: Term) -> list[str]:
    """Which of `boxes`, `image_size` and `labels` the term's loss cannot do without."""
    try:
        parameters = inspect.signature(getattr(term.loss, "forward", term.loss)).parameters
    except (TypeError, ValueError):  # a built-in function
        return []
    return [p.name for p in list(parameters.values())[2:] if p.name in _FOUND_IN_THE_STEP and p.default is p.empty]


def loss_arguments(
    term: Term, needed: list[str], batch: Any, detector: DetectorInputs, pairs: int
) -> list[dict[str, Any]]:
    """The loss's keyword arguments for each of a term's pairs of tensors."""
    given = term.loss_args(batch) if term.loss_args else {}
    if not isinstance(given, Mapping):
        raise ConfigError(f"loss_args must return a dict of keyword arguments, not a {type(given).__name__}.")
    missing = [name for name in needed if name not in given]
    if "labels" in missing:
        missing.remove("labels")
        given = {**given, "labels": _labels(batch)}
    if not missing:
        return [dict(given)] * pairs
    results = detector.results
    is_ambiguous = len(results) > 1 and (pairs % len(results) or as_tap(term.student).call is not None)
    if not results or is_ambiguous or any(targets is None for _, targets in results):
        raise ConfigError(
            "the loss needs boxes and an image size, which are found unaided only where the step gives images and "
            "targets to a torchvision detector. Give the Term "
            "loss_args=lambda batch: {'boxes': [one (k, 4) xyxy tensor an image], 'image_size': (height, width)}."
        )
    found = [
        {"boxes": [target["boxes"] for target in targets], "image_size": tuple(images.tensors.shape[-2:])}
        for images, targets in results
    ]
    return [{**{name: found[pair * len(found) // pairs][name] for name in missing}, **given} for pair in range(pairs)]


def _labels(batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        candidates = [batch[key] for key in _LABEL_KEYS if key in batch]
    else:
        candidates = list(batch[1:]) if isinstance(batch, list | tuple) else []
    candidates = [c for c in candidates if isinstance(c, Tensor) and c.ndim == 1 and not c.is_floating_point()]
    if len(candidates) != 1:
        raise ConfigError(
            f"the loss needs labels, and the batch has {len(candidates)} tensors that could be them. "
            "Give the Term loss_args=lambda batch: {'labels': ...}."
        )
    return candidates[0]
