"""The distillation terms that a row can name. Teacher and student are tapped at the same place."""

from collections.abc import Mapping
from functools import partial

from prunekit import Term
from prunekit.losses import CWDLoss, FeatureMSE, KLDivergence

_TERMS = {
    # The classifier's
    "kl": ("net.fc", partial(KLDivergence, tau=4)),
    "layer3_mse": ("net.layer3", FeatureMSE),
    # The detector's. Its classes do not share a softmax, so its logits are compared over positions.
    "logits_cwd": ("net.head.classification_head.cls_logits", CWDLoss),
    "fpn_mse": ("net.backbone.fpn", FeatureMSE),
}


def make_terms(weights: Mapping[str, float]) -> list[Term]:
    terms = []
    for name, weight in weights.items():
        path, loss = _TERMS[name]
        terms.append(Term(student=path, teacher=path, loss=loss(), weight=weight, name=name))
    return terms
