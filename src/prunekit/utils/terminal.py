"""Printing names that come from files, which may hold a terminal's control characters."""

from typing import TextIO

from prunekit.errors import escape_controls


def escape_lines(text: str) -> str:
    """`text` with every control character but the line feed escaped."""
    return "\n".join(map(escape_controls, text.split("\n")))


def show(text: str, file: TextIO | None = None) -> None:
    print(escape_lines(text), file=file)
