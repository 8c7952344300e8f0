"""The size of a unit's weights."""

import numpy as np
import torch
from torch import nn

from prunekit.analysis import Analysis


def magnitudes(model: nn.Module, analysis: Analysis) -> np.ndarray:
    """Each unit's squared weights, in every parameter but the biases, each parameter having an equal say."""
    scores = np.zeros(len(analysis.alive))
    for key, parameter in model.named_parameters():
        for axis, units in {} if key.endswith("bias") else analysis.graph.tensors.get(key, {}).items():
            slices = parameter.detach().movedim(axis, 0).reshape(parameter.shape[axis], -1)
            squares = torch.linalg.vector_norm(slices.float(), dim=1).square().nan_to_num(0, 0).cpu().numpy()
            np.add.at(scores, analysis.left(units), squares / (squares.mean() or 1))
    return scores
