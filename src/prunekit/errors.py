"""The errors that prunekit raises on purpose, and its warning."""

import difflib
import re
import warnings
from collections.abc import Iterable

# Control characters, line separators, and the marks that reorder text on a terminal.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class PrunekitError(Exception):
    """Base of every error that prunekit raises on purpose."""


class ConfigError(PrunekitError, ValueError):
    """An option is out of range, or does not fit the model or the run."""


class BudgetError(PrunekitError, ValueError):
    """The model cannot be made as small as was asked."""


class TraceError(PrunekitError):
    """The model cannot be run or followed on the given input."""


class CheckpointError(PrunekitError):
    """A checkpoint, plan or weights file is unreadable, or belongs to another model."""


class DataError(PrunekitError):
    """A data set is missing, malformed or ambiguous. Control characters in the message are escaped."""

    def __init__(self, message: str = "") -> None:
        # A loader worker's error is built again from its traceback, whose last line is escaped already.
        super().__init__(message if "Traceback (most recent call last):\n" in message else escape_controls(message))


class ExportError(PrunekitError):
    """An export failed, or disagrees with the model."""


class TrainingError(PrunekitError):
    """Something happened during the run that would make the result wrong."""


class WiringError(TrainingError):
    """A step connects the layers in a way that the cuts so far are wrong for."""


class UnsupportedError(PrunekitError):
    """The set-up is one in which prunekit cannot give a right result."""


class PrunekitWarning(UserWarning):
    """Category of every prunekit warning."""


def escape_controls(text: str) -> str:
    """`text` with its control characters spelled out, so that a name from a file cannot steer a terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    warnings.warn(message, PrunekitWarning, stacklevel=3)


def is_misconfiguration(error: BaseException) -> bool:
    """Lightning's error for a user's mistake. By name, since each Lightning package has its own class."""
    return type(error).__name__ == "MisconfigurationException"


def nearest(name: str, candidates: Iterable[str]) -> str:
    """The candidates most like a mistyped `name`, quoted for a message."""
    matches = difflib.get_close_matches(name, [c for c in candidates if c], n=3, cutoff=0)
    return ", ".join(map(repr, matches)) or "none"
