"""Rebuilding a model's dense form from what surgery recorded."""

import torch
from torch import nn

from prunekit.surgery.origins import origins
from prunekit.surgery.shrink import regrow
from prunekit.surgery.tensors import named_tensors


def with_dense_shapes(copy: nn.Module) -> nn.Module:
    """Give a pruned copy its dense shapes back, with the lost channels dead.

    It computes what the pruned model does, so work that depends on the data (proposals, NMS) is the same in both.
    """
    before = named_tensors(copy)
    origin_by_key = origins(copy)
    grown = regrow(copy)
    after = named_tensors(copy)
    with torch.inference_mode(False), torch.no_grad():
        for key in grown:
            small, large, origin = before[key].tensor, after[key].tensor, origin_by_key[key]
            if not isinstance(large, nn.Parameter):
                large.fill_(1)  # it may be a variance
            kept = [torch.tensor(origin["kept"].get(axis, range(size))) for axis, size in enumerate(small.shape)]
            large[torch.meshgrid(*kept, indexing="ij")] = small
    return copy
