"""Bringing BatchNorm's running statistics up to date, after the layers ahead of it have changed."""

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from prunekit.pruning.calibration.reconstruction import Reconstruction
from prunekit.pruning.calibration.samples import Batch, Calibration, choose_path
from prunekit.utils.failures import suppress_model_errors
from prunekit.utils.forwards import StopForward
from prunekit.utils.hooks import HookSet
from prunekit.utils.isolation import isolated
from prunekit.utils.torch_compat import BatchNorm

_MOST_CHANGE = 10.0  # of a channel's standard deviation


@torch.no_grad()
def recalibrate_norms(work: Reconstruction, model: nn.Module, batches: Calibration) -> None:
    """Give the norms that learn in `model` the mean of their batch statistics in the copy, as training would."""
    paths = [path for path, norm in _tracking_norms(model).items() if norm.training and norm.momentum != 0]
    for path, found in _input_statistics(work.model, paths, batches, as_in_training=True).items():
        mean, variance = work.own_tensors([f"{path}.running_mean", f"{path}.running_var"]).values()
        mean.copy_(found.mean)
        variance.copy_(found.batch_variance)


@torch.no_grad()
def align_norms(work: Reconstruction, samples: Calibration) -> None:
    """Move each norm's running statistics as its inputs have moved, and undo that in its weight and bias.

    In eval mode nothing changes. Without this, the first training step would normalise away a refit's scale and shift.
    """
    graph = work.analysis.graph
    units = {path: graph.tensors.get(f"{path}.running_mean", {}).get(0) for path in _tracking_norms(work.model)}
    stays = {path: work.stays(own) for path, own in units.items() if own is not None and graph.groups_in(own)}
    paths = [path for path in stays if work.model.get_submodule(path).affine]
    if all(reader.training for reader in work.readers):  # the step may not run in eval mode
        return
    before, after = (_input_statistics(model, paths, samples) for model in (samples.dense, work.model))
    for path in (path for path in before if path in after):
        old_mean, old_variance = torch.stack(before[path][:2])[:, stays[path].nonzero()[:, 0].to(samples.device)]
        eps = cast(BatchNorm, work.model.get_submodule(path)).eps
        keys = [f"{path}.{name}" for name in ("running_mean", "running_var", "weight", "bias")]
        mean, variance, weight, bias = work.own_tensors(keys).values()
        ratio = ((after[path].variance + eps) / (old_variance + eps)).sqrt().clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
        gain, moved = weight / (variance + eps).sqrt(), after[path].mean - ratio * (old_mean - mean)
        bias += gain * (moved - mean)
        mean.copy_(moved)
        variance *= ratio.square()
        weight.copy_(gain * (variance + eps).sqrt())


def _tracking_norms(model: nn.Module) -> dict[str, BatchNorm]:
    modules = model.named_modules()
    return {path: norm for path, norm in modules if path and isinstance(norm, BatchNorm) and norm.track_running_stats}


class _Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor  # over all samples
    batch_variance: Tensor  # within a batch, unbiased, on average


def _input_statistics(
    model: nn.Module, paths: Collection[str], batches: Calibration, *, as_in_training: bool = False
) -> dict[str, _Statistics]:
    """The statistics of the inputs of those norms that run. `as_in_training` normalises each batch by its own."""
    if not paths:
        return {}
    norms: dict[Any, str] = {model.get_submodule(path): path for path in paths}
    before = {norm: torch.stack([norm.running_mean, norm.running_var]) for norm in norms}
    # Sums of the means, of the squares, of the batches' variances, and of ones. Around the old mean, for precision.
    sums = {norm: norm.running_mean.new_zeros(4, len(norm.running_mean)) for norm in norms}
    calls: Counter[nn.Module] = Counter()
    expected = None

    def add(norm: Any, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        count, axes = x.numel() // x.shape[1], [0, *range(2, x.ndim)]
        mean = x.mean(axes, keepdim=True)
        variance, mean = (x - mean).square_().mean(axes), mean.flatten()
        if as_in_training and count > 1:
            # Through the buffers and not in training mode, in which SyncBatchNorm would wait for the other ranks.
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
        if count > as_in_training:
            moved = mean - before[norm][0]
            found = torch.stack(
                [moved, variance + moved**2, variance * count / max(count - 1, 1), torch.ones_like(mean)]
            )
            sums[norm] += (count * found).where(found.isfinite().all(), 0)
        calls[norm] += 1
        if calls == expected:
            raise StopForward

    def run(batch: Batch, training: bool) -> None:
        calls.clear()
        choose_path(model, training=training)
        with isolated(batch.seed), contextlib.suppress(StopForward):
            batch.program().run(model)

    hooks, training = HookSet(), as_in_training
    for norm in norms:
        hooks.before(norm, add)
    try:
        for batch in batches:
            with suppress_model_errors() if training and expected is None else contextlib.nullcontext():
                run(batch, training)
                expected = expected or (calls.copy() if len(calls) == len(norms) else Counter())
                continue
            run(batch, training := False)  # a detector's training path needs targets
    finally:
        hooks.remove()
    for norm, (mean, variance) in before.items():
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
    batches.ranks.add_up(*sums.values())
    counts = torch.stack([own[3, 0] for own in sums.values()]).tolist()
    found = {}
    for (norm, path), count in zip(norms.items(), counts, strict=True):
        if count > 1:
            moved, squares, batch_variance, _ = sums[norm] / count
            found[path] = _Statistics(before[norm][0] + moved, (squares - moved**2).relu(), batch_variance)
    return found
