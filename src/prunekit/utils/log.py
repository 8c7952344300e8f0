"""What prunekit prints. `logging.getLogger("prunekit").setLevel(logging.WARNING)` silences them."""

import logging
import sys
from typing import TextIO

from tqdm.auto import tqdm

from prunekit.errors import escape_controls


class _Terminal(logging.Handler):
    """Shows a message above any progress bar, unless the application's own handlers show it."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        if not any(_shows(handler, record) for handler in handlers):
            tqdm.write(f"prunekit: {record.getMessage()}", file=sys.stderr)


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    has_terminal = getattr(handler, "stream", None) in (sys.stderr, sys.stdout) or hasattr(handler, "console")  # rich's
    return has_terminal and record.levelno >= handler.level


logger = logging.getLogger("prunekit")
logger.addHandler(_Terminal())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def escape_lines(text: str) -> str:
    """`text` with every control character but the line feed escaped."""
    return "\n".join(map(escape_controls, text.split("\n")))


def show(text: str, file: TextIO | None = None) -> None:
    print(escape_lines(text), file=file)
