"""Putting generated tables into the docs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from prunekit.utils.files import write_text

DOCS = Path(__file__).parents[1] / "docs"


def markdown_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Short rows are filled up with empty cells."""
    lines = [[*cells, *[""] * (len(head) - len(cells))] for cells in [head, ["---"] * len(head), *rows]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def put(page: str | Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->` in a page of docs/."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = (DOCS / page).read_text(encoding="utf-8").split(start)
    write_text(DOCS / page, f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")
