"""The `prunekit` command: finds the subcommand, and turns a user's mistake into one message and exit status 2."""

import errno
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prunekit import __version__
from prunekit.commands import COMMANDS, run
from prunekit.errors import ConfigError, PrunekitError, PrunekitWarning, is_misconfiguration, nearest
from prunekit.utils.log import escape_lines, show

_EXTRAS = {"timm": "timm", "onnx": "onnx", "onnxruntime": "onnx", "onnxscript": "onnx"}
_BROKEN_PIPE = 141  # what a shell reports for SIGPIPE
_NOISE = (
    ".*LeafSpec",
    ".*`tensorboardX` has been removed",
    "No seed found",
    ".*smaller than the logging interval",
)


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"prunekit {__version__}" if name == "--version" else _usage())
        return 0
    try:
        if name not in COMMANDS:
            raise ConfigError(f"There is no command {name!r}. Nearest: {nearest(name, COMMANDS)}.")
        with _plain_output():
            run(name, arguments)
        return 0
    except BrokenPipeError:
        # The reader (`| head`) has had enough; Python would complain again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE  # not 0: a fit has been cut short
    except Exception as error:
        if (message := _mistake(error)) is None or os.environ.get("PRUNEKIT_TRACEBACK"):
            raise
        show(f"prunekit: error: {message}", sys.stderr)
        return 2


def _usage() -> str:
    rows = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return f"usage: prunekit COMMAND [options]\n\n{rows}\n\n`prunekit COMMAND --help` lists a command's options."


def _mistake(error: Exception) -> str | None:
    """What to tell the user; None for a bug, in prunekit or in their module, which needs its traceback."""
    # Loader workers and spawned ranks pass an error on as the text of its traceback.
    if relayed := re.match(r"(?s).*\nprunekit\.errors\.\w+: (.*)", str(error)):
        return relayed[1].strip()
    if isinstance(error, PrunekitError) or is_misconfiguration(error):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        extra = f" In prunekit's checkout, run: pip install '.[{_EXTRAS[package]}]'" if package in _EXTRAS else ""
        return f"A package is not installed: {str(error).rstrip('.')}.{extra}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        return f"A file cannot be written: {error.strerror}."
    return None


@contextmanager
def _plain_output() -> Iterator[None]:
    """prunekit's warnings as single lines, no advertisements, and no control characters from a file's name."""

    def show_warning(message: Warning | str, category: type[Warning], *where: Any, **options: Any) -> None:
        if issubclass(category, PrunekitWarning):
            show(f"warning: {message}", sys.stderr)
        else:
            usual(escape_lines(str(message)), category, *where, **options)

    def clean(record: logging.LogRecord) -> bool:
        record.msg, record.args = escape_lines(record.getMessage()), ()
        return "Tip: For seamless" not in record.msg

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in ("pytorch_lightning", "lightning.pytorch")]
    with warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show_warning
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        for logger in loggers:
            logger.addFilter(clean)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeFilter(clean)


if __name__ == "__main__":
    sys.exit(main())
