"""The distillation terms that a row can name. Teacher and student are tapped at the same place."""

from collections.abc import Mapping
from functools import partial

from benchmarks.accuracy.problems import Problem
from prunekit import Term
from prunekit.losses import CWDLoss, FeatureMSE, KLDivergence

_TERMS = {
    # The classifiers'
    "kl": ("net.{last}", partial(KLDivergence, tau=4)),
    "layer3_mse": ("net.layer3", FeatureMSE),
    # The detector's. Its classes do not share a softmax, so its logits are compared over positions.
    "logits_cwd": ("net.head.classification_head.cls_logits", CWDLoss),
    "fpn_mse": ("net.backbone.fpn", FeatureMSE),
}


def make_terms(problem: Problem, weights: Mapping[str, float]) -> list[Term]:
    terms = []
    for name, weight in weights.items():
        path, loss = _TERMS[name]
        path = path.format(last=problem.output_layers[0])
        terms.append(Term(student=path, teacher=path, loss=loss(), weight=weight, name=name))
    return terms
