"""Small problems whose answers can be worked out without prunekit."""

import copy

import numpy as np
import torch
from torch import nn

from prunekit import LassoPruner
from prunekit.pruning.calibration.statistics import Moments, Regression


def regression(x, weight, y, taps=1, has_bias=False):
    """Units count from 1, `taps` columns each."""
    moments = Moments(x.shape[1], y.shape[1], x.device)
    for rows in zip(x.split(77), y.split(77), strict=True):
        moments.add(*rows)
    units = np.repeat(np.arange(1, x.shape[1] // taps + 1), taps)
    return Regression(moments.finish(), weight.double(), units, has_bias)


def pruned(dense, x, batch_size=16, **options):
    model = copy.deepcopy(dense)
    pruner = LassoPruner(model, x[:1], **{"prune_ratio": 0.5, "round_to": 1, **options})
    return model, pruner.prune(x.split(batch_size), progress=False)


def merely_cut(dense, plan):
    model = copy.deepcopy(dense)
    plan.apply(model)
    return model


@torch.no_grad()
def error(model, dense, x):
    expected = copy.deepcopy(dense).eval()(x)
    return float((copy.deepcopy(model).eval()(x) - expected).norm() / expected.norm())


@torch.no_grad()
def with_copies(layer):
    """Its second half of outputs repeats the first."""
    axis = int(isinstance(layer, nn.modules.conv._ConvTransposeNd))
    for tensor in (layer.weight.transpose(0, axis), layer.bias):
        tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2]
    return layer


def assert_same_weights(a, b, tolerance=1e-6):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=tolerance, rtol=tolerance)
