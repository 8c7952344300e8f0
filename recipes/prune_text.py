"""Prunes and distils a Hugging Face text classifier or causal language model, and writes a folder to share.

    python prune_text.py distilbert/distilbert-base-uncased-finetuned-sst-2-english reviews.csv --keep 0.25
    python prune_text.py distilbert/distilgpt2 plays.txt --keep 0.7 --epochs 1

A CSV or TSV file has the columns `text` and `label`, which holds a class's number or name. Any other file is running
text for a language model. A tenth of the data validates.
"""

import argparse
import csv
import io
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from prunekit import AutoPruningCallback, DistillationCallback, Plan
from prunekit.errors import ConfigError, PrunekitError

Sample = dict[str, Any]


class TextModule(pl.LightningModule):
    """Trains a model of transformers with its own loss."""

    def __init__(self, net: torch.nn.Module, lr: float) -> None:
        super().__init__()
        self.net, self.lr = net.train(), lr

    def training_step(self, batch: Sample, batch_idx: int) -> torch.Tensor:
        return self.net(**batch).loss

    def validation_step(self, batch: Sample, batch_idx: int) -> None:
        output, labels = self.net(**batch), batch["labels"]
        self.log("val_loss", output.loss, batch_size=len(labels))
        if labels.ndim == 1:
            self.log("val_accuracy", (output.logits.argmax(1) == labels).float().mean(), batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as that.") from error


def texts_and_labels(path: Path) -> list[tuple[str, str]]:
    """The rows below the line that names the two columns, whichever mark separates those."""
    for mark in ",;\t|":
        rows = ([cell.strip() for cell in row] for row in csv.reader(io.StringIO(read(path)), delimiter=mark))
        headers = ([cell.lower() for cell in row] for row in rows)
        if names := next((row for row in headers if {"text", "label"} <= {*row}), None):
            break
    else:
        raise ConfigError(f"{path} needs a first line that names the columns `text` and `label`.")
    found = []
    for row in filter(any, rows):
        if any(row[len(names) :]):
            raise ConfigError(f"{path} has more cells than columns in {mark.join(row)!r}. Put that text in quotes.")
        cells = dict(zip(names, row, strict=False))
        found.append((cells.get("text", ""), cells.get("label", "")))
    return found


def labelled_texts(path: Path, tokenizer: Any, classes: dict[str, int], length: int) -> list[Sample]:
    rows = texts_and_labels(path)
    known = {str(number): number for number in classes.values()} | {name.lower(): classes[name] for name in classes}
    if unknown := {label for _, label in rows if label.lower() not in known}:
        raise ConfigError(f"{path} has the label {min(unknown)!r}, and the model knows only {', '.join(known)}.")
    samples = [
        {**tokenizer(text, truncation=True, max_length=length), "labels": known[label.lower()]} for text, label in rows
    ]
    return [samples[index] for index in torch.randperm(len(samples))]  # the file may be sorted by class


def windows(path: Path, tokenizer: Any, length: int) -> list[Sample]:
    ids = torch.tensor(tokenizer(read(path), verbose=False)["input_ids"])
    return [{"input_ids": part, "labels": part} for part in ids.split(length) if len(part) == length]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("data", type=Path)
    parser.add_argument("--keep", type=float, default=0.5, help="the share of the FLOPs that stays")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a sample")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, default=Path("pruned"), help="a new folder")
    options = parser.parse_args(argv)
    if min(options.epochs, options.batch, options.length, options.lr) <= 0:
        raise ConfigError("--epochs, --batch, --length and --lr must be positive.")
    if not options.data.is_file():
        raise ConfigError(f"There is no file {options.data}. Check the path.")
    if options.output.is_file() or any(options.output.glob("*")):
        raise ConfigError(f"{options.output} exists, and is not an empty folder. Choose another --output.")
    callbacks = [AutoPruningCallback(keep=options.keep), DistillationCallback()]

    pl.seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.data.suffix.lower() in (".csv", ".tsv"):
        model = AutoModelForSequenceClassification.from_pretrained(options.model, dtype=torch.float32)
        if tokenizer.pad_token is None:  # as with GPT-2
            tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
        classes = {name: number for number, name in model.config.id2label.items()}
        samples = labelled_texts(options.data, tokenizer, classes, options.length)
        batching = {"collate_fn": lambda batch: dict(tokenizer.pad(batch, return_tensors="pt"))}
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        samples, batching = windows(options.data, tokenizer, options.length), {}
    if (held_out := len(samples) // 10) == 0:
        raise ConfigError(f"{options.data} gives {len(samples)} samples, and ten are the least. Give more text.")
    train = DataLoader(samples[:-held_out], options.batch, shuffle=True, **batching)
    val = DataLoader(samples[-held_out:], options.batch, **batching)

    trainer = pl.Trainer(
        max_epochs=options.epochs, devices=1, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(TextModule(model, options.lr), train, val)
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    Plan.of(model).save(options.output / "prunekit_plan.json")
    print(f'Load it with prunekit.load_pruned(transformers.{type(model).__name__}, "{options.output}")')


if __name__ == "__main__":
    try:
        main()
    except PrunekitError as error:
        print(f"prune_text.py: error: {error}", file=sys.stderr)
        sys.exit(2)
