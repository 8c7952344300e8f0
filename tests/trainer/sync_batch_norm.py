"""Lets torch's own SyncBatchNorm run on gloo ranks, so that the tracer sees the ops that it sees on a GPU."""

import functools
from unittest import mock

import pytorch_lightning as pl
import torch
from torch import nn


def by_channel(x):
    return x.transpose(0, 1).flatten(1)


def spread(vector, x):
    return vector.reshape(-1, *(1,) * (x.ndim - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(by_channel(x), dim=1, correction=0)
    return mean, (variance + eps) ** -0.5


def batch_norm_gather_stats_with_counts(x, means, scales, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (1 / scales.square() - eps + (means - mean).square()) / total
    running_mean += momentum * (mean - running_mean)
    running_var += momentum * (variance * total / (total - 1) - running_var)
    return mean, (variance + eps) ** -0.5


def batch_norm_elemt(x, weight, bias, mean, scale, eps):
    return torch.addcmul(spread(bias, x), x - spread(mean, x), spread(weight * scale, x))


def batch_norm_backward_reduce(grad, x, mean, scale, *_):
    plain, centred = (by_channel(each).sum(1) for each in (grad, grad * (x - spread(mean, x))))
    return plain, centred, centred * scale, plain.clone()


def batch_norm_backward_elemt(grad, x, mean, scale, weight, plain, centred, counts):
    through_statistics = spread(plain, x) + (x - spread(mean, x)) * spread(centred * scale.square(), x)
    return spread(weight * scale, x) * (grad - through_statistics / counts.sum())


@functools.cache
def enable():
    """For the rest of this process: CPU kernels for the five ops, and no refusal of CPU tensors."""
    forward_ops = batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt
    library = torch.library.Library("aten", "IMPL")
    for kernel in (*forward_ops, batch_norm_backward_reduce, batch_norm_backward_elemt):
        library.impl(kernel.__name__, kernel, "CPU")
    # SyncBatchNorm accepts whichever device has been added to torch.
    cpu_is_added = mock.patch.object(torch._C, "_get_privateuse1_backend_name", mock.Mock(return_value="cpu"))
    nn.SyncBatchNorm.forward = cpu_is_added(nn.SyncBatchNorm.forward)
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda self, module: None
    return library  # the kernels last as long as this does


class SyncBatchNormOnCpu(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        enable()

    def on_train_start(self, trainer, pl_module):
        assert any(isinstance(module, nn.SyncBatchNorm) for module in pl_module.modules())
