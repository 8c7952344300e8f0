"""Measuring BatchNorm's running statistics again, after the layers ahead of it have changed."""

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.pruning.calibration.passes import choose_path
from prunekit.pruning.calibration.samples import Batch, Calibration
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.forwards import StopForward
from prunekit.utils.hooks import HookSet
from prunekit.utils.isolation import isolated
from prunekit.utils.torch_compat import BatchNorm


def learning_norms(model: nn.Module) -> list[str]:
    """The BatchNorm layers that follow the data. One that the user holds in eval mode is not among them."""
    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, BatchNorm) and module.training and module.track_running_stats and module.momentum != 0
    ]


def recalibrate(model: nn.Module, paths: Collection[str], calibration: Calibration) -> list[str]:
    """In one pass of a scratch copy, give these norms the mean of their batch statistics. Returns the changed keys."""
    norms: dict[Any, str] = {model.get_submodule(path): path for path in paths}
    # Rows: the sums of the means and of the variances, and how many values stand behind them.
    sums = {norm: norm.running_mean.new_zeros(3, len(norm.running_mean)) for norm in norms}
    before = {norm: (norm.running_mean.clone(), norm.running_var.clone()) for norm in norms}
    calls: Counter[nn.Module] = Counter()
    expected = None

    def use_batch_statistics(norm: Any, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> None:
        # Through the buffers and not in training mode, in which SyncBatchNorm would wait for the other ranks.
        x = args[0] if args else next(iter(kwargs.values()))
        count = x.numel() // x.shape[1]
        if count > 1:
            axes = [0, *range(2, x.ndim)]
            mean = x.mean(axes, keepdim=True)
            variance, mean = (x - mean).square_().mean(axes), mean.flatten()
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
            found = torch.stack([mean, variance * count / (count - 1), torch.ones_like(mean)])
            sums[norm] += (count * found).where(found.isfinite().all(), 0)
        calls[norm] += 1
        if calls == expected:
            raise StopForward

    def run(batch: Batch) -> None:
        calls.clear()
        with isolated(batch.index), contextlib.suppress(StopForward):
            batch.program.run(model)

    hooks = HookSet()
    for norm in norms:
        hooks.before(norm, use_batch_statistics)
    choose_path(model, training=True)
    try:
        for batch in calibration if norms else ():
            try:
                run(batch)
            except Exception as error:
                raise_machine_failure(error)
                if batch.index:
                    raise
                choose_path(model, training=False)  # a detector's training path needs targets
                run(batch)
            expected = expected or calls.copy()
    finally:
        hooks.remove()
    changed = []
    for norm, path in norms.items():
        calibration.ranks.add_up(sums[norm])
        is_measured = bool(sums[norm][2].all())
        mean, variance = sums[norm][:2] / sums[norm][2] if is_measured else before[norm]
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
        changed += [f"{path}.running_mean", f"{path}.running_var"] * is_measured
    return changed
