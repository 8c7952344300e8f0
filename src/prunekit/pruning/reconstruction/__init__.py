"""`Repair` lives in `prunekit.pruning.calibration`."""

from prunekit.pruning.calibration import Repair

__all__ = ["Repair"]
