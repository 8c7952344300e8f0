"""Reading text files, and the numbers and flags in them, as editors and labelling tools write them."""

import codecs
import math
import re
from pathlib import Path

from prunekit.errors import DataError

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (b"<\0", "utf-16-le"),
    (b"\0<", "utf-16-be"),
)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*?encoding\s*=\s*["']([^"']+)["']""")
# Windows tools declare these and write their supersets.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}


def read_text(path: Path, limit: int) -> str:
    """The file's text, by its byte-order mark or its XML declaration, or else as UTF-8. `limit` is in bytes."""
    try:
        if path.stat().st_size > limit:
            raise DataError(f"{path} is over the limit of {limit >> 20:,} MiB for such a file. Split or remove it.")
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        encoding = _encoding(data)
        return data.decode(encoding)
    except LookupError as error:
        raise DataError(f"{path} declares an {error}. Save it as UTF-8.") from error
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(f"{path}, line {line}, is not {encoding} text. Save the file as UTF-8.") from error


def _encoding(data: bytes) -> str:
    if marked := next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None):
        return marked
    if not (declared := _DECLARED.match(data[:1024])):
        return "utf-8"
    name = codecs.lookup(declared[1].decode("ascii", "replace")).name
    # .NET declares UTF-16 in files that it saves as UTF-8. A declaration that could be read as bytes is not UTF-16.
    return "utf-8" if name.startswith(("utf-16", "utf-32")) else _SUPERSETS.get(name, name)


def number(value: object) -> float:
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


def flag(value: object) -> bool:
    return value.strip().lower() in ("1", "1.0", "true", "yes") if isinstance(value, str) else value == 1


def stated_size(width: object, height: object) -> tuple[int, int] | None:
    """None where a tool wrote nothing useful, such as 0x0."""
    try:
        size = round(number(width)), round(number(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None
