"""Running copies of a model on unlabelled samples, and refitting the layers that lose inputs by least squares."""

from prunekit.pruning.calibration.reconstruction import Repair
from prunekit.pruning.calibration.samples import Calibration

__all__ = ["Calibration", "Repair"]
