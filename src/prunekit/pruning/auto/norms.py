"""Making BatchNorm's training mode agree with a refit, which was made with the running statistics."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from prunekit.pruning.calibration import Calibration
from prunekit.pruning.calibration.passes import choose_path
from prunekit.pruning.reconstruction import Reconstruction
from prunekit.utils.hooks import HookSet
from prunekit.utils.isolation import isolated
from prunekit.utils.torch_compat import BatchNorm

_MOST_CHANGE = 10.0  # of a channel's standard deviation


@torch.no_grad()
def align_norms(work: Reconstruction, samples: Calibration) -> None:
    """Move each norm's running statistics as its inputs have moved, and undo that in its weight and bias.

    In eval mode nothing changes. Without this, the first training step would normalise away a refit's scale and shift.
    """
    paths = [
        path
        for path, module in work.model.named_modules()
        if path and isinstance(module, BatchNorm) and module.affine and module.track_running_stats
    ]
    paths = [path for path in paths if f"{path}.running_mean" in work.analysis.graph.tensors]
    if not paths or all(reader.training for reader in work.readers):  # the step may not run in eval mode
        return
    before, after = (_input_statistics(model, paths, samples) for model in (samples.dense, work.model))
    for path in paths:
        units = work.analysis.graph.tensors[f"{path}.running_mean"].get(0)
        if units is None or not work.analysis.graph.groups_in(units) or path not in before.keys() & after.keys():
            continue
        old_mean, old_variance = before[path][:, work.stays(units)]
        new_mean, new_variance = after[path]
        eps = cast(BatchNorm, work.model.get_submodule(path)).eps
        keys = [f"{path}.{name}" for name in ("running_mean", "running_var", "weight", "bias")]
        mean, variance, weight, bias = work.own_tensors(keys).values()
        ratio = ((new_variance + eps) / (old_variance + eps)).sqrt().clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
        gain, moved = weight / (variance + eps).sqrt(), new_mean - ratio * (old_mean - mean)
        bias += gain * (moved - mean)
        mean.copy_(moved)
        variance *= ratio.square()
        weight.copy_(gain * (variance + eps).sqrt())


def _input_statistics(model: nn.Module, paths: Sequence[str], samples: Calibration) -> dict[str, Tensor]:
    """The mean and the variance of each channel that these norms read, for those that run."""
    norms: dict[Any, str] = {model.get_submodule(path): path for path in paths}
    sums = {norm: norm.running_mean.new_zeros(3, len(norm.running_mean)) for norm in norms}

    def add(norm: Any, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        axes = [0, *range(2, x.ndim)]
        x = x - norm.running_mean.view(-1, *[1] * (x.ndim - 2))  # or float32 might lose the variance
        found = torch.stack([x.sum(axes), x.square_().sum(axes), x.new_full(x.shape[1:2], x.numel() // x.shape[1])])
        sums[norm] += found.where(found.isfinite().all(), 0)

    hooks = HookSet()
    for norm in norms:
        hooks.before(norm, add)
    choose_path(model, training=False)
    try:
        for batch in samples:
            with isolated(batch.index):
                batch.program.run(model)
    finally:
        hooks.remove()
    found = {}
    for norm, path in norms.items():
        total, squares, count = samples.ranks.summed(sums[norm])
        if count[0] > 1:
            found[path] = torch.stack(
                [norm.running_mean + total / count, (squares / count - (total / count) ** 2).relu()]
            )
    return found
