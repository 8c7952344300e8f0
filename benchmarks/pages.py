"""Putting generated tables into the docs."""

from pathlib import Path

from prunekit.files import write_text

DOCS = Path(__file__).parents[1] / "docs"


def put(page, name, text):
    """Replace what stands between `<!-- name -->` and `<!-- /name -->` in a page of docs/."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = (DOCS / page).read_text(encoding="utf-8").split(start)
    write_text(DOCS / page, f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}")
