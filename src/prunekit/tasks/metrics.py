"""Mean average precision, and counting each sample once where a distributed sampler repeats some."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics.detection import MeanAveragePrecision

from prunekit.utils.options import check_choice, check_whole

Protocol = Literal["coco", "voc07"]

# pycocotools ignores an object whose area is outside every range: finding it or missing it costs nothing.
# Marking it as a crowd would also excuse any stray detection that lies inside it.
_IGNORED_AREA = 1e11


def mean_average_precision(
    detections: Sequence[Mapping[str, Tensor]],
    targets: Sequence[Mapping[str, Tensor]],
    *,
    protocol: Protocol = "coco",
    max_detections: int = 100,
) -> dict[str, float]:
    """`map`, `ap50` and `ap75` as COCO defines them; with "voc07", `map` is the 11-point AP at IoU 0.5.

    `max_detections` counts for each image and class. With no object to find, every figure is 0.
    """
    check_choice("protocol", protocol, get_args(Protocol))
    check_whole("max_detections", max_detections, least=1)
    metric = MeanAveragePrecision(
        # torchmetrics' own thresholds are float32, which moves recalls such as 0.07 to the other side.
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        max_detection_thresholds=[1, min(10, max_detections), max_detections],
        extended_summary=True,
        sync_on_compute=False,
    )
    metric.warn_on_many_detections = False
    if not any(len(d["boxes"]) for d in detections) or not any(len(t["boxes"]) for t in targets):
        return {"map": 0.0, "ap50": 0.0, "ap75": 0.0}
    metric.update([dict(d) for d in detections], [_ground_truth(target) for target in targets])
    # pycocotools' summary gives -1 for any cap but 100, so average its table: (IoU, recall, class, area, cap).
    precision = metric.compute()["precision"][..., 0, -1]
    overall = precision[0, ::10] if protocol == "voc07" else precision
    return {"map": _mean(overall), "ap50": _mean(precision[0]), "ap75": _mean(precision[5])}


def _ground_truth(target: Mapping[str, Tensor]) -> dict[str, Tensor]:
    labels = target["labels"]
    area = target.get("area", torch.zeros_like(labels)).float()
    if "difficult" in target:
        area = area.masked_fill(target["difficult"].bool(), _IGNORED_AREA)
    crowd = target.get("iscrowd", torch.zeros_like(labels)).long()
    return {"boxes": target["boxes"], "labels": labels, "area": area, "iscrowd": crowd}


def _mean(precision: Tensor) -> float:
    """Classes without objects hold -1, and are left out."""
    known = precision[precision >= 0]
    # pycocotools adds an epsilon to each denominator, which leaves a perfect score just short of 1.
    return round(known.mean().item(), 12) if len(known) else 0.0


class SamplerPadding:
    """Follows one rank's batches through a validation or test epoch. The repeated samples are a rank's last."""

    def __init__(self) -> None:
        self.seen = 0

    def real_samples(self, trainer: pl.Trainer, batch_idx: int, size: int) -> int:
        """How many of this batch's `size` samples, from the first, no other rank has."""
        before = self.seen if batch_idx else 0
        self.seen = before + size
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = loader[0] if isinstance(loader, list | tuple) else loader
        for holder in (loader, getattr(loader, "batch_sampler", None)):
            if isinstance(sampler := getattr(holder, "sampler", None), DistributedSampler):
                total = len(sampler.dataset)  # type: ignore[arg-type]
                return max(0, min(size, len(range(sampler.rank, total, sampler.num_replicas)) - before))
        return size
