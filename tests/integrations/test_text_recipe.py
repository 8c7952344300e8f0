"""recipes/prune_text.py, from tiny models in folders."""

import runpy
from pathlib import Path

import pytest
import torch

import prunekit
from tests.test_docs import ROOT

pytestmark = pytest.mark.integrations

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXTS = [(f"{'very ' * (n % 5)}{('bad', 'good')[n % 2]} film", n % 2) for n in range(60)]


@pytest.fixture
def library():
    return pytest.importorskip("transformers")


def run(library, model, *arguments):
    model.save_pretrained("dense")
    library.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained("dense")
    runpy.run_path(str(ROOT / "recipes" / "prune_text.py"))["main"](["dense", *arguments])


def classifier(library):
    config = library.BertConfig(intermediate_size=128, id2label={0: "no", 1: "yes"}, **SIZES)
    return library.BertForSequenceClassification(config)


def write_reviews(labels):
    Path("reviews.csv").write_text("text,label\n" + "".join(f"{text},{labels[label]}\n" for text, label in TEXTS))


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"good, very",yes\nbad,0\n',
        "\ufeffLabel;Text\r\nyes;good, very\r\n;\r\n\r\n0;bad\r\n",
        "Reviews\n\nid\t text\t label\n1\tgood, very\t yes\n2\tbad\t 0",
    ],
)
def test_a_table_is_read_as_people_save_it(library, content):
    (path := Path("reviews.csv")).write_text(content, encoding="utf-8", newline="")
    read = runpy.run_path(str(ROOT / "recipes" / "prune_text.py"))["texts_and_labels"]
    assert read(path) == [("good, very", "yes"), ("bad", "0")]
    path.write_text("label,text\nyes,good, very")
    with pytest.raises(prunekit.PrunekitError, match="in quotes"):
        read(path)


def test_a_classifier_learns_and_its_folder_serves_a_pipeline(library):
    write_reviews(["0", "Yes"])
    run(library, dense := classifier(library), "reviews.csv", "--lr", "3e-3", "--epochs", "15")
    loaded, ids = prunekit.load_pruned(type(dense), "pruned"), torch.ones(1, 6, dtype=torch.long)
    assert prunekit.count(loaded, ids).flops <= 0.51 * prunekit.count(dense, ids).flops
    classify = library.pipeline("text-classification", model=loaded, tokenizer="pruned")
    assert [found["label"] for found in classify(["very good film", "bad film"])] == ["yes", "no"]


def test_a_language_models_folder_generates_what_it_had_learnt(library):
    Path("text.txt").write_text("very good film " * 100)
    dense = library.GPT2LMHeadModel(library.GPT2Config(bos_token_id=2, eos_token_id=3, **SIZES)).eval()
    optimizer, windows = torch.optim.Adam(dense.parameters(), 3e-3), torch.tensor([7, 5, 8] * 8).view(3, 8)
    for _ in range(60):
        optimizer.zero_grad()
        dense(windows, labels=windows).loss.backward()
        optimizer.step()
    run(library, dense, "text.txt", "--length", "8", "--epochs", "1")
    loaded, ids = prunekit.load_pruned(type(dense), "pruned"), torch.tensor([[7, 5]])
    assert prunekit.count(loaded, ids).flops <= 0.55 * prunekit.count(dense, ids).flops
    assert loaded.generate(ids, max_new_tokens=3).tolist() == [[7, 5, 8, 7, 5]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reviews.csv"], "label 'maybe'"),
        (["reviews.csv", "--output", "dense"], "another --output"),
        (["a"], "no file"),
    ],
)
def test_mistakes_are_refused_before_the_fit(library, arguments, message):
    write_reviews(["no", "maybe"])
    with pytest.raises(prunekit.PrunekitError, match=message):
        run(library, classifier(library), *arguments)
