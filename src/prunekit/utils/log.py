"""prunekit's messages. `logging.getLogger("prunekit").setLevel(logging.WARNING)` silences them."""

import logging
import sys

from tqdm.auto import tqdm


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
