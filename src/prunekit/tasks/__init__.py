"""Ready LightningModules around torchvision's and timm's networks."""

from prunekit.tasks.classification import ClassificationTask
from prunekit.tasks.detection import DetectionTask
from prunekit.tasks.metrics import mean_average_precision

__all__ = ["ClassificationTask", "DetectionTask", "mean_average_precision"]
