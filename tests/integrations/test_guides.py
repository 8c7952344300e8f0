import pytest

from tests.test_docs import ROOT, examples

pytestmark = pytest.mark.integrations


@pytest.mark.parametrize(
    ("guide", "library"),
    [
        ("timm", "timm"),
        ("transformers", "transformers"),
        ("text", "transformers"),
        ("smp", "segmentation_models_pytorch"),
    ],
)
def test_the_guide_runs_and_its_assertions_hold(guide, library):
    pytest.importorskip(library)
    namespace = {"__name__": "__main__"}
    for example in examples(ROOT / "docs" / "guides" / f"{guide}.md"):
        exec(compile(example, f"{guide}.md", "exec"), namespace)
    assert namespace["loaded"] is not namespace["model"]
