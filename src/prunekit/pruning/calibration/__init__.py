"""Running copies of a model on calibration samples, and seeing what its layers read and write."""

from prunekit.pruning.calibration.samples import Calibration

__all__ = ["Calibration"]
