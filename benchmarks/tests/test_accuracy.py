"""The accuracy benchmark's bookkeeping, on a few random images."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torchvision.io import write_jpeg

pytest.importorskip("torch_pruning")
pytest.importorskip("matplotlib")

from benchmarks.accuracy import pretrained, protocol, rows, tables
from benchmarks.accuracy import store as store_module
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.peer import prune_with_peer
from benchmarks.accuracy.problems import ImageClassifier
from benchmarks.accuracy.protocol import Row, mapping_over
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.training import Method, Run, train
from prunekit import count
from prunekit.tasks import ClassificationTask
from prunekit.tasks.small_models import small_resnet

pytestmark = pytest.mark.filterwarnings("ignore:.*but have no `val_dataloader`")

ROWS = [
    Row("dense", "reference", 1.0, [Method("dense")]),
    Row("ours", "prunekit", 0.5, [Method("fisher", {"interval": 1, "end_step": 2})]),
]
PAGE = "kept\n<!-- detector -->old<!-- /detector -->\nkept\n"


@dataclass
class Classifier(ImageClassifier):
    """ResNet-8 on noise."""

    root: Path = Path()
    dense_steps: int = 3
    extra_steps: int = 3
    batch_size: int = 4
    dense_lr: float = 1e-2
    round_to: int = 8

    name, output_layers, timing_batch = "classifier", ("fc",), 4

    @property
    def splits(self):
        generator = torch.Generator().manual_seed(0)
        return {
            split: (torch.randn(size, 1, 8, 8, generator=generator), torch.randint(10, (size,), generator=generator))
            for split, size in (("train", 32), ("val", 16), ("test", 48))
        }

    def _task(self, *, fresh, **options):
        return ClassificationTask("small_resnet", 10, **options)


@pytest.fixture
def problem():
    return Classifier()


def test_an_interrupted_benchmark_continues_to_the_same_weights(problem, tmp_path, monkeypatch):
    started = []

    def fails_once(problem, run, dense):
        started.append(run)
        if len(started) == 3:
            raise KeyboardInterrupt
        return train(problem, run, dense)

    unbroken, broken = Store(problem, tmp_path / "unbroken"), Store(problem, tmp_path / "broken")
    protocol.measure(unbroken, ROWS, [0])
    monkeypatch.setattr(store_module, "train", fails_once)
    with pytest.raises(KeyboardInterrupt):
        protocol.measure(broken, ROWS, [0])
    assert not any("test" in json.loads(file.read_text()) for file in broken.folder.glob("*.json"))
    protocol.measure(broken, ROWS, [0])

    assert (started.count(started[0]), started.count(started[1]), started.count(started[2])) == (1, 1, 2)
    ours, expected = (store.networks(started[2])["net"].state_dict() for store in (broken, unbroken))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    tested = ["test" in json.loads(file.read_text()) for file in broken.folder.glob("*.json")]
    assert sum(tested) == len(ROWS) < len(tested)  # the learning rates that lost never see the test split


@pytest.mark.parametrize(
    ("kind", "scores", "chosen"),
    [
        ("peer", {1e-2: 5, 3e-3: 6, 1e-3: 7, 3e-4: 7}, 1e-3),
        ("fisher", {1e-2: 5, 3e-3: 4, 3e-2: 6, 1e-1: 7}, 1e-1),
        ("lasso", {1e-2: 5, 3e-3: 4, 3e-2: 4}, 1e-2),
        ("dense", {1e-2: 5}, 1e-2),
    ],
)
def test_the_best_method_tries_learning_rates_for_as_long_as_it_gains(kind, scores, chosen):
    worse, better = Method(kind, {"handicap": 1}), Method(kind, {"handicap": 0})
    store = SimpleNamespace(
        problem=Classifier(), trained=lambda run: {"val": scores[run.lr] - run.method.options["handicap"]}
    )
    best, tried = protocol.search(store, Row("row", "side", 0.5, [worse, better]), seed=0)
    assert (best.method, best.lr) == (better, chosen)
    assert [record["val"] for record in tried] == [4, *scores.values()]


@pytest.mark.slow
def test_two_jobs_give_the_results_of_one(problem, tmp_path):
    found = []
    for jobs in (1, 2):
        with mapping_over(jobs) as each:
            rows = protocol.measure(Store(problem, tmp_path / str(jobs)), ROWS, [0, 1], each)["rows"]
        found.append([(row["lr"], run["seed"], run["test"], run["widths"]) for row in rows for run in row["runs"]])
    assert found[0] == found[1]


def test_a_changed_set_up_does_not_reuse_runs(problem, tmp_path):
    run = Run(Method("dense"), 1.0, 1e-2, 0)
    steps = [Store(replace(problem, dense_steps=steps), tmp_path).trained(run)["steps"] for steps in (1, 2)]
    assert steps == [1, 2]


def test_the_peer_gets_nearly_all_of_its_budget(problem):
    dense = small_resnet(10)
    pruned = prune_with_peer(replace(problem, round_to=4), dense, 0.5, (), importance="magnitude", scope="uniform")
    assert 0.48 <= count(pruned, problem.example()).macs / count(dense, problem.example()).macs <= 0.5


def test_a_lower_resolution_alone_is_the_largest_that_meets_the_budget(problem):
    dense = small_resnet(10)
    resized = train(problem, Run(Method("resized"), 0.5, 1e-3, 0), dense).net
    shares = [count(dense, torch.zeros(1, 1, size, size)).macs for size in (resized.size, resized.size + 2, 8)]
    assert shares[0] <= shares[2] / 2 < shares[1]


def result_row(label, side, keep, val, tests):
    costs = {"flops": 1000 * keep, "params": 2000, "steps": 9, "cpu_s": 3, "wall_s": 4, "latency_ms": 8 * keep}
    cut = {"test_after_cut": None, "cut_step": None} if keep == 1 else {"test_after_cut": 10, "cut_step": 2}
    method = {"kind": label, "options": {}, "distill": {}}
    runs = [{"val": val, "test": test, **cut, **costs} for test in tests]
    return {"label": label, "side": side, "keep": keep, "method": method, "lr": 0.1, "tried": [{}], "runs": runs}


def test_the_page_is_filled_from_the_json(tmp_path):
    rows = [
        result_row("dense", "reference", 1.0, 92, [91, 92, 93]),
        result_row("peer", "Torch-Pruning", 0.5, 88, [88, 88.5, 89]),
        result_row("chosen", "prunekit", 0.5, 91, [88, 90, 92]),
    ]
    machine = dict.fromkeys(("cpu", "vectors", "threads", "torch", "torch-pruning"), "x")
    results = {"problem": "detector", "machine": machine, "rows": rows}
    (tmp_path / "accuracy_detector.json").write_text(json.dumps(results))
    page = tmp_path / "page.md"
    page.write_text(PAGE)

    assert main(["--only", "docs", "--results", str(tmp_path), "--page", str(page)]) == 0
    text = page.read_text()
    assert "| 50% | chosen | 3 | 50.0% | 2k | 10.00 ± 0.00 (2) | 90.00 ± 2.00 | 9 | 3 (4) | 4.0 (50%) |" in text
    assert (text.count("kept"), text.count("old")) == (2, 0)
    tables.fill(page, [results])
    assert page.read_text() == text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_new_rows_join_stored_ones_only_where_the_dense_models_are_the_same():
    def results(dense_tests, *rows):
        return {"setup": {}, "rows": [result_row("dense", "reference", 1.0, 92, dense_tests), *rows]}

    stored = results([91], result_row("ours", "prunekit", 0.5, 1, [1]), result_row("old", "prunekit", 0.25, 2, [2]))
    rows = result_row("ours", "prunekit", 0.5, 3, [3]), result_row("peer", "Torch-Pruning", 0.5, 4, [4])
    new = results([91], *rows)
    new["rows"][0]["runs"][0]["latency_ms"] *= 3
    found = [(row["label"], *row["runs"]) for row in protocol.merged(stored, new)["rows"]]
    expected = [("dense", 91, 24), ("peer", 4, 4), ("ours", 3, 4), ("old", 2, 6)]
    assert [(label, run["test"], run["latency_ms"]) for label, run in found] == expected
    assert protocol.merged(stored, other := results([90], *rows)) == other


def test_a_row_with_fewer_seeds_keeps_the_stored_ones_that_still_hold():
    def results(dense_tests, row):
        return {
            "problem": "detector",
            "setup": {},
            "rows": [result_row("dense", "reference", 1.0, 9, dense_tests), row],
        }

    stored = results([30, 32, 40], result_row("peer", "Torch-Pruning", 0.5, 1, [20, 21, 22]))
    fewer = protocol.merged(stored, results([30], result_row("ours", "prunekit", 0.5, 1, [30])))
    assert [run["test"] for run in fewer["rows"][0]["runs"]] == [30, 32, 40]
    for score, expected in ((20, [20, 21, 22]), (25, [25])):  # a changed score makes the stored seeds stale
        again = protocol.merged(stored, results([30], result_row("peer", "Torch-Pruning", 0.5, 1, [score])))
        assert [run["test"] for run in again["rows"][1]["runs"]] == expected


@pytest.mark.parametrize(("kind", "expected"), [("peer", [0.5, 0.7]), ("dense", [1e-2])])
def test_given_rates_replace_the_search_but_not_the_dense_rate(kind, expected):
    store = SimpleNamespace(problem=Classifier(), trained=lambda run: {"val": run.lr})
    best, tried = protocol.search(store, Row("row", "side", 0.5, [Method(kind)]), seed=0, rates=[0.5, 0.7])
    assert ([record["val"] for record in tried], best.lr) == (expected, expected[-1])


def test_missing_data_is_refused_before_any_run(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--flowers", str(tmp_path), "--bccd", str(tmp_path / "absent"), "--runs", str(tmp_path / "runs")])
    assert "--bccd" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def tiny_resnet(problem):
    torch.manual_seed(0)
    options = {"channels": (32, 32, 32, 32), "layers": (1, 1, 1, 1)}
    return pytest.importorskip("timm").create_model("resnet18", num_classes=problem.classes, **options)


def tiny_transformer(problem):
    library = pytest.importorskip("transformers")
    family = "Dinov2" if "dinov2" in problem.name else "ViT"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_hidden_layers": 2}
    config = getattr(library, f"{family}Config")(**sizes, image_size=32, patch_size=8, num_labels=problem.classes)
    torch.manual_seed(0)
    return pretrained._Logits(getattr(library, f"{family}ForImageClassification")(config))


def test_the_peer_takes_heads_and_leaves_the_embedding_whole():
    problem = pretrained.FlowersDinov2(size=32)
    problem.example = lambda: torch.zeros(1, 3, 32, 32)
    options = {"importance": "magnitude", "scope": "uniform", "whole_embedding": True}
    pruned = prune_with_peer(problem, tiny_transformer(problem), 0.75, (), **options)
    shapes = [layer.weight.shape for name, layer in pruned.named_modules() if name.endswith("o_proj")]
    assert [outputs for outputs, _ in shapes] == [64, 64]
    assert all(inputs < 64 and inputs % 8 == 0 for _, inputs in shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "network", "table"),
    [
        (pretrained.ImageNetSample, tiny_resnet, rows.IMAGENET_RESNET18[:4]),
        (pretrained.ImageNetSampleViT, tiny_transformer, rows.IMAGENET_VIT),
        (pretrained.Flowers, tiny_resnet, rows.FLOWERS_RESNET18[:5]),
        (pretrained.FlowersDinov2, tiny_transformer, rows.FLOWERS_DINOV2),
    ],
)
def test_each_pretrained_case_runs_at_a_tiny_size(kind, network, table, tmp_path, monkeypatch):
    is_flowers = issubclass(kind, pretrained.Flowers)
    folders = [f"{split}/{name}" for split in ("train", "val", "test") for name in "ab"]
    files = [
        f"{folder}/{index}.jpg" for folder in (folders if is_flowers else ["calibration", "test"]) for index in range(8)
    ]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        write_jpeg(torch.randint(256, (3, 20, 20), dtype=torch.uint8), str(tmp_path / file))
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"{file},3\n" for file in files))
    monkeypatch.setattr(kind, "network", network)
    problem = kind(
        tmp_path, batch_size=4, size=32, **({"dense_steps": 2, "extra_steps": 3} if is_flowers else {"val_images": 4})
    )

    results = protocol.measure(Store(problem, tmp_path / "runs"), table, [0])
    dense = results["rows"][0]["runs"][0]
    for row in results["rows"]:
        assert row["keep"] - 0.15 < row["runs"][0]["flops"] / dense["flops"] <= row["keep"]
    assert ("KL from dense" in tables.scores(results)) != is_flowers
    assert "| prunekit Auto" in tables.scores(results)
