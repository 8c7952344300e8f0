"""The data, the network and the metric of each text case. A batch is a dict of the network's keyword arguments."""

import copy
import csv
import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pytorch_lightning as pl
import torch
import transformers
from torch import Tensor, nn

import prunekit
from benchmarks.accuracy.meters import flops
from benchmarks.accuracy.problems import Problem
from benchmarks.sessions import timed_session

Batch = dict[str, Tensor]


class Task(pl.LightningModule):
    def __init__(self, net: nn.Module, lr: float, steps: int) -> None:
        super().__init__()
        self.net, self.lr, self.steps = net, lr, steps

    def forward(self, **batch: Tensor) -> Any:
        return self.net(**batch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.net(**batch).loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.steps, pct_start=0.1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def unlabelled(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "labels"}


@dataclass
class Text(Problem):
    """A model as it was published. Both sides calibrate on `samples` texts."""

    root: Path = Path("data/text")
    dense_steps: int = 0
    extra_steps: int = 0
    batch_size: int = 32
    dense_lr: float = 1e-4
    round_to: int = 8
    samples: int = 512
    precision: str = "bf16-mixed" if torch.cpu.get_capabilities().get("avx512_bf16") else "32-true"

    source: ClassVar[str]  # on the Hugging Face hub
    file: ClassVar[str]
    metric: ClassVar[str]
    rates, timing_batch, has_one_dense_model = (1e-4,), 1, True

    def network(self) -> nn.Module:
        raise NotImplementedError

    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.source)

    def for_peer(self, dense: nn.Module) -> nn.Module:
        """The same function, in layers that Torch-Pruning knows."""
        return dense

    def batches(self, split: str, order: list[int] | None = None) -> list[Batch]:
        """The texts of a split, or those at these indices."""
        raise NotImplementedError

    def training_batches(self, count: int, seed: int) -> list[Batch]:
        """Shuffled epochs, cut to `count` batches."""
        generator, found = torch.Generator().manual_seed(seed), []
        while len(found) < count:
            epoch = self.batches("train", torch.randperm(len(self.splits["train"]), generator=generator).tolist())
            found += [epoch[index] for index in torch.randperm(len(epoch), generator=generator)]
        return found[:count]

    def calibration_batches(self, seed: int) -> list[Batch]:
        return self.training_batches(math.ceil(self.samples / self.batch_size), seed)

    def raw_outputs(self, net: nn.Module, images: Batch) -> Tensor:
        return net(**images).logits

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        return net(**batch).loss


@dataclass
class Sentiment(Text):
    name, file, metric = "sentiment", "sentiment.csv", "accuracy"
    source, output_layers = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ("classifier",)

    def network(self) -> nn.Module:
        return transformers.AutoModelForSequenceClassification.from_pretrained(self.source)

    @cached_property
    def splits(self) -> dict[str, list[tuple[list[int], int]]]:
        with (self.root / self.file).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        splits: dict[str, list[tuple[list[int], int]]] = {"train": [], "val": [], "test": []}
        for row, ids in zip(rows, self.tokenizer()([row["text"] for row in rows])["input_ids"], strict=True):
            splits[row["split"]].append((ids, int(row["label"])))
        return splits

    def batches(self, split: str, order: list[int] | None = None) -> list[Batch]:
        """Sentences of like length share a batch, which halves the padding."""
        texts = self.splits[split] if order is None else [self.splits[split][index] for index in order]
        texts = sorted(texts, key=lambda text: len(text[0]))
        return [_padded(texts[start : start + self.batch_size]) for start in range(0, len(texts), self.batch_size)]

    def example(self, batch_size: int = 1) -> Batch:
        """A sentence of the median length."""
        texts = sorted(self.splits["train"], key=lambda text: len(text[0]))
        return unlabelled(_padded([texts[len(texts) // 2]] * batch_size))

    @torch.no_grad()
    def score(self, net: nn.Module, split: str) -> float:
        return self._accuracy(lambda batch: self.raw_outputs(net.eval(), batch), split)

    def _accuracy(self, logits_of: Any, split: str) -> float:
        hits = (logits_of(unlabelled(batch)).argmax(1) == batch["labels"] for batch in self.batches(split))
        return 100 * sum(int(each.sum()) for each in hits) / len(self.splits[split])


def _padded(texts: list[tuple[list[int], int]]) -> Batch:
    ids = [torch.tensor(each) for each, _ in texts]
    return {
        "input_ids": nn.utils.rnn.pad_sequence(ids, batch_first=True),
        "attention_mask": nn.utils.rnn.pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": torch.tensor([label for _, label in texts]),
    }


@dataclass
class SentimentInt8(Sentiment):
    """After a short fit, and as an INT8 file in onnxruntime."""

    extra_steps: int = 84  # three epochs

    name, rates = "sentiment_int8", (1e-4, 3e-4)

    def test_figures(self, net: nn.Module) -> dict[str, float]:
        if flops(self, net) == flops(self, self.network()):  # the dense model, whose float file is the baseline
            return super().test_figures(net)
        session = self._session(net, int8=self.calibration_batches(0)[:4])
        figures = {f"{split}_int8": self._accuracy(_runner(session), split) for split in ("val", "test")}
        alone = [unlabelled(_padded([text])) for text in self.splits["val"][:32]]
        for name, batches in (("speedup_alone", alone), ("speedup_batched", [self.example(self.batch_size)])):
            figures[name] = _speedup(_runner(session), _runner(self._dense_session), batches)
        return super().test_figures(net) | figures

    @cached_property
    def _dense_session(self) -> Any:
        return self._session(self.network(), int8=None)

    def _session(self, net: nn.Module, int8: list[Batch] | None) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            prunekit.export(net, self.example(2), f"{folder}/model.onnx", dynamic_size=True, int8=int8)
            return timed_session(f"{folder}/model.onnx")


def _runner(session: Any) -> Any:
    return lambda batch: torch.from_numpy(session.run(None, {name: x.numpy() for name, x in batch.items()})[0])


def _speedup(run: Any, run_dense: Any, batches: list[Batch], rounds: int = 9) -> float:
    """The median ratio of CPU times. The two take turns."""

    def seconds(each: Any) -> float:
        each(batches[0])  # the other has emptied the caches
        start = time.process_time()
        for batch in batches:
            each(batch)
        return time.process_time() - start

    return statistics.median(seconds(run_dense) / seconds(run) for _ in range(rounds))


@dataclass
class Shakespeare(Text):
    """The first nine tenths of the text train. Windows from all over each of the last twentieths validate and test."""

    batch_size: int = 4
    samples: int = 128
    window: int = 64
    val_windows: int = 48
    test_windows: int = 192

    name, file, metric = "shakespeare", "shakespeare.txt", "perplexity"
    source, output_layers = "distilbert/distilgpt2", ("lm_head",)

    def network(self) -> nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(self.source)

    def for_peer(self, dense: nn.Module) -> nn.Module:
        """Torch-Pruning knows no `Conv1D`, and takes heads from separate layers for queries, keys and values."""
        net = copy.deepcopy(dense)
        net.config.use_cache = False
        for block in net.transformer.h:
            block.attn.c_attn = _Projections(block.attn.c_attn, block.attn.num_heads)
            for parent, name in ((block.attn, "c_proj"), (block.mlp, "c_fc"), (block.mlp, "c_proj")):
                setattr(parent, name, _linear(getattr(parent, name).weight, getattr(parent, name).bias))
        return net

    @cached_property
    def splits(self) -> dict[str, Tensor]:
        text = (self.root / self.file).read_text(encoding="utf-8")
        ids = torch.tensor(self.tokenizer()(text, verbose=False)["input_ids"])
        windows = ids.unfold(0, self.window, self.window)
        train, val, test = windows.tensor_split([len(windows) * 18 // 20, len(windows) * 19 // 20])
        val, test = (
            each[torch.linspace(0, len(each) - 1, min(count, len(each))).long()]
            for each, count in ((val, self.val_windows), (test, self.test_windows))
        )
        return {"train": train, "val": val, "test": test}

    def batches(self, split: str, order: list[int] | None = None) -> list[Batch]:
        windows = self.splits[split] if order is None else self.splits[split][order]
        return [{"input_ids": ids, "labels": ids} for ids in windows.split(self.batch_size)]

    def example(self, batch_size: int = 1) -> Batch:
        return {"input_ids": self.splits["train"][:batch_size].clone()}

    @torch.no_grad()
    def score(self, net: nn.Module, split: str) -> float:
        losses = (self.loss(net.eval(), batch).item() * len(batch["labels"]) for batch in self.batches(split))
        return math.exp(sum(losses) / len(self.splits[split]))

    def validation_score(self, net: nn.Module) -> float:
        return -self.score(net, "val")


@dataclass
class ShakespeareFit(Shakespeare):
    extra_steps: int = 50

    name, rates = "shakespeare_fit", (1e-4, 3e-4)


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


class _Split(tuple[Tensor, ...]):
    def split(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return self


class _Projections(nn.Module):
    """GPT-2's fused layer as three. Its caller splits the result."""

    def __init__(self, fused: nn.Module, heads: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = map(_linear, fused.weight.chunk(3, 1), fused.bias.chunk(3))
        self.num_attention_heads = heads

    def forward(self, tokens: Tensor) -> _Split:
        return _Split(layer(tokens) for layer in self.children())
