"""The size of a unit's weights."""

import numpy as np
import torch
from torch import nn

from prunekit.analysis import Analysis
from prunekit.pruning.importance.base import parameter_slices


def magnitudes(model: nn.Module, analysis: Analysis) -> np.ndarray:
    """Each unit's squared weights, in every parameter but the biases, each parameter having an equal say."""
    scores = np.zeros(len(analysis.alive))
    for key, units, rows in parameter_slices(model, analysis):
        if not (key.endswith("bias") or "bias" in key.rpartition(".")[2].split("_")):
            squares = torch.linalg.vector_norm(rows.float(), dim=1).square().nan_to_num(0, 0).cpu().numpy()
            np.add.at(scores, units, squares / (squares.mean() or 1))
    return scores
