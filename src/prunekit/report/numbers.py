"""Numbers, shapes and columns as a report writes them."""

from collections.abc import Sequence

from prunekit.errors import escape_controls


def short(number: float, unit: str = "") -> str:
    """With a decimal prefix from ten thousand up: 9,408 and 4.089 G."""
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= max(size, 1e4):
            return f"{number / size:#.4g}".rstrip(".") + f" {prefix}{unit}"
    return f"{number:,.0f} {unit}".rstrip()


def score(value: float, *, like: float | None = None, sign: str = "") -> str:
    """A metric, with as many decimals as suit its size, or that of `like`."""
    size = abs(value if like is None else like)
    return format(value, sign + (".2f" if size >= 10 else ".4f" if size >= 0.01 or not size else ".3g"))


def shapes(input_shapes: Sequence[Sequence[object]], between: str = "x") -> str:
    return ", ".join(between.join(map(str, shape)) for shape in input_shapes)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Columns under a ruled heading; the first is flush left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join((str.ljust if at == 0 else str.rjust)(cell, widths[at]) for at, cell in enumerate(row)).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    """With control characters spelled out, and the surrogates of an undecodable name, which UTF-8 cannot hold."""
    return escape_controls(text).encode("utf-8", "backslashreplace").decode()
