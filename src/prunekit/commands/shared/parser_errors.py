"""Turning jsonargparse's reports into one plain message."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager

from prunekit.errors import ConfigError, PrunekitError


@contextmanager
def as_config_errors() -> Iterator[None]:
    """jsonargparse wraps whatever goes wrong in a report on every type that the value might have had."""
    try:
        yield
    except (argparse.ArgumentError, ValueError, TypeError) as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, PrunekitError):
                raise cause from None
            cause = cause.__cause__ or cause.__context__
        report = str(error)
        advice = " `--model.help CLASS`, `--data.help CLASS` and `--help` list the options." * ("not accept" in report)
        raise ConfigError(_shortened(report) + advice) from error


def _shortened(report: str) -> str:
    noise = re.compile(
        r"Does not validate against|Subtypes:|Errors:|Given value type:|Given value: (Namespace|NestedArg|[\[{])"
        r"|Expected a <class '(NoneType|list)'>|Expected a path but|Problem with given class_path '[\w.]+\.Callback'"
        r"|Not a valid subclass of \w+($|\. Got value: \[)|Subclass types expect|a class path \(str\)|a dict with"
    )
    lines = (line.strip().removeprefix("- ") for line in report.splitlines())
    text = " ".join(dict.fromkeys(line for line in lines if line and not noise.match(line)))
    for pattern, plain in (
        (r'Parser key "(.+?)":', r"\1:"),
        (r"Problem with given class_path '(.+?)':", r"\1:"),
        (r"<class '(.+?)'>|typing\.", r"\1"),
        (r"Expected a dot import path string: (\S+)", r"No class is named \1; give its full path, as in package.\1."),
    ):
        text = re.sub(pattern, plain, text)
    return f"{text.rstrip('.')}."
