"""Putting generated tables into the results page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from prunekit.utils.files import write_text

PAGE = Path(__file__).parents[1] / "docs" / "results.md"


def markdown_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Short rows are filled up with empty cells."""
    lines = [[*cells, *[""] * (len(head) - len(cells))] for cells in [head, ["---"] * len(head), *rows]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def put(name: str, text: str, page: Path | None = None) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->` in the results page, or else print it."""
    page, start, end = page or PAGE, f"<!-- {name} -->", f"<!-- /{name} -->"
    before, found, rest = page.read_text(encoding="utf-8").partition(start)
    if found:
        write_text(page, f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")
    else:
        print(text)
