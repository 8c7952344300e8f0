"""The text benchmark, on tiny models and a few made-up lines."""

import json
import math
from pathlib import Path

import pytest
import torch

pytest.importorskip("torch_pruning")
pytest.importorskip("transformers")

import transformers

from benchmarks.accuracy.text.__main__ import CASES, main
from benchmarks.accuracy.text.problems import Sentiment, Shakespeare, Text


def tokenize(text, **_):
    def ids(line):
        return [1 + ord(letter) % 31 for letter in line]

    return {"input_ids": ids(text) if isinstance(text, str) else list(map(ids, text))}


def tiny_classifier(problem):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=32, dim=64, n_heads=16, n_layers=2, hidden_dim=256)
    return transformers.DistilBertForSequenceClassification(config).eval()


def tiny_decoder(problem):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=64, n_head=8, n_layer=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    lines = [f"{split},{n % 2},{'words ' * (1 + n % 3)}{n}" for split in ("train", "val", "test") for n in range(64)]
    Path("sentiment.csv").write_text("\n".join(["split,label,text", *lines]))
    Path("shakespeare.txt").write_text("To be, or not to be. " * 250)
    monkeypatch.setattr(Text, "tokenizer", lambda _: tokenize)
    monkeypatch.setattr(Sentiment, "network", tiny_classifier)
    monkeypatch.setattr(Shakespeare, "network", tiny_decoder)


def test_the_peers_form_of_gpt2_is_the_same_function():
    problem = Shakespeare(Path())
    dense, example = problem.network(), problem.example(2)
    torch.testing.assert_close(problem.for_peer(dense)(**example).logits, dense(**example).logits)


def test_a_model_that_knows_nothing_has_the_perplexity_of_its_vocabulary():
    problem = Shakespeare(Path())
    (net := problem.network()).lm_head.weight.data.zero_()
    assert problem.score(net, "test") == pytest.approx(32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.name)
def test_each_case_runs_one_row_at_a_time_and_fills_its_table(kind):
    Path("page.md").write_text(f"<!-- {kind.name} --><!-- /{kind.name} -->")
    options = ["--data", ".", "--runs", "runs", "--results", ".", "--page", "page.md", "--rates", "1e-3"]
    for side in ("Torch-Pruning", "prunekit"):
        main([*options, "--only", kind.name, "--rows", side])
    rows = json.loads(Path(f"text_{kind.name}.json").read_text())["rows"]
    assert [row["side"] for row in rows] == ["reference", "Torch-Pruning", "prunekit"]
    for row in rows:
        (run,) = row["runs"]
        assert row["keep"] - 0.1 < run["flops"] / rows[0]["runs"][0]["flops"] <= row["keep"]
        assert math.isfinite(run["test"])
        assert f"| {row['label']} |" in Path("page.md").read_text()
