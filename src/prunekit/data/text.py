"""Reading text files, and the numbers and flags in them, as editors and labelling tools write them."""

import json
import math
import re
from pathlib import Path
from typing import Any

from prunekit.errors import DataError

MAX_LIST_BYTES = 512 << 20


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise DataError(f"{path} is over the limit of {limit >> 20:,} MiB for such a file. Split or remove it.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, limit: int) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. XML and JSON go to their parsers as bytes instead."""
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _undecodable(path, error) from error


def read_json(path: Path, limit: int) -> Any:
    try:
        return json.loads(read_bytes(path, limit))
    except UnicodeDecodeError as error:
        raise _undecodable(path, error) from error
    except RecursionError as error:
        raise DataError(f"{path} is nested too deeply: annotations need six levels. Mend or remove it.") from error
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}. Mend or remove it.") from error


def _undecodable(path: Path, error: UnicodeDecodeError) -> DataError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return DataError(f"{path}, line {line}, is not {error.encoding} text. Save the file as UTF-8.")


def read_lines(path: Path, limit: int = MAX_LIST_BYTES) -> list[tuple[int, str]]:
    """Each line of a list with its number, stripped, without blank lines and `#` comments."""
    # Joining two files leaves a byte-order mark inside; old Windows tools end a file with Ctrl-Z.
    lines = (line.strip("\ufeff\x1a\0").strip() for line in re.split(r"\r*\n|\r", read_text(path, limit)))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]


def parse_number(value: object) -> float:
    """A finite number, also from text with a decimal comma. Raises ValueError, with the cause, otherwise."""
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*", value):
        raise ValueError(f"{value.strip()!r} may have a decimal comma or a thousands separator")
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError("it is missing" if value is None else f"{value!r:.40} is not a number")
    return result


def parse_flag(value: object) -> bool:
    return value.strip().lower() in ("1", "1.0", "true", "yes") if isinstance(value, str) else value == 1


def stated_size(width: object, height: object) -> tuple[int, int] | None:
    """None where a tool wrote nothing useful, such as 0x0."""
    try:
        size = round(parse_number(width)), round(parse_number(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None
