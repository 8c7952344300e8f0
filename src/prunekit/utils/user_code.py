"""Finding the line of the user's code that a message should name."""

import inspect
import os
import traceback
from collections.abc import Iterable

import torch

PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE + os.sep, "<eval_with_key>")  # torch.fx's code


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """The first of these (file, line) pairs that lies outside torch and prunekit."""
    for file, line in frames:
        if not file.startswith(_NOT_THE_USERS) and not file.endswith(("contextlib.py", "functools.py")):
            return f"{os.path.basename(file)}:{line}"
    return ""


def current_line() -> str:
    """The user's innermost line that is running now."""
    return users_line((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))


def line_of(error: BaseException) -> str:
    """The user's innermost line in the traceback, as "model.py:41"; empty if there is none."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    return users_line(reversed(frames))


def raised_at(error: BaseException) -> str:
    """The same for the end of a message: " (model.py:41)"."""
    line = line_of(error)
    return f" ({line})" if line else ""
