"""Distillation losses, each called as `loss(student, teacher, ...)`."""

from prunekit.distill.losses.base import DistillationLoss
from prunekit.distill.losses.cwd import CWDLoss
from prunekit.distill.losses.dist import DISTLoss
from prunekit.distill.losses.dkd import DKDLoss
from prunekit.distill.losses.fgd import FGDLoss
from prunekit.distill.losses.kl import KLDivergence
from prunekit.distill.losses.mgd import MGDLoss
from prunekit.distill.losses.mse import FeatureMSE, RelativeMSE
from prunekit.distill.losses.pkd import PKDLoss
from prunekit.distill.losses.sigmoid_kl import SigmoidKLDivergence

__all__ = [
    "CWDLoss",
    "DISTLoss",
    "DKDLoss",
    "DistillationLoss",
    "FGDLoss",
    "FeatureMSE",
    "KLDivergence",
    "MGDLoss",
    "PKDLoss",
    "RelativeMSE",
    "SigmoidKLDivergence",
]
