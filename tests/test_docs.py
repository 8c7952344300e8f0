import ast
import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prunekit
from prunekit.graph.op import RULES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))  # their examples need other libraries: see tests/integrations
SOURCES = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>> " in path.read_text(encoding="utf-8")]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_and_their_assertions_hold(page):
    namespace, rules = {"__name__": "__main__"}, dict(RULES)
    try:
        for example in examples(page):
            exec(compile(example, page.name, "exec"), namespace)
    finally:
        for name in RULES.keys() - rules.keys():
            del RULES[name]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT / "src")))
def test_docstring_examples_hold(path):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    results = doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch, "nn": torch.nn})
    assert not results.failed


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@pytest.mark.parametrize("page", [*PAGES, *GUIDES, ROOT / "benchmarks" / "README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "src").rglob("*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"(?m)^\| (`.*?) \|", prose(ROOT / "docs" / "troubleshooting.md"))
    quotes = [quote for cell in cells if "from torch" not in cell for quote in re.findall("`(.*?)`", cell)]
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []


def test_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in prunekit.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


def test_public_names_import_without_the_optional_packages():
    # Not matplotlib: torchmetrics imports it wherever it is installed. import-linter keeps it out of the algorithms.
    blocked = ["pycocotools", "jsonargparse", "timm", "onnx", "onnxruntime", "lightning"]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked})); from prunekit import *"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
