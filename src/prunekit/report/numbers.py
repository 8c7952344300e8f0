"""Numbers and shapes as a report writes them."""

from collections.abc import Sequence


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
