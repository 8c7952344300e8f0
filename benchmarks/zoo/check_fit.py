"""Fitting one model of sequence_models.py under the default pair of callbacks, and checking the result."""

import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import prunekit
from benchmarks.zoo.sequence_models import SEQUENCES
from oracles.twins import attention_written_out

KEEP = 0.6
CACHES = {"dynamic": {}, "static": {"cache_implementation": "static"}}


class Trained(pl.LightningModule):
    """Its `forward` returns all that the model does, and it generates as it validates."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch)

    def training_step(self, batch, batch_idx):
        return self(**batch)["loss"]

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch)["loss"], batch_size=1)
        if can_generate(self.model):
            generated(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def can_generate(model):
    return getattr(model, "can_generate", bool)()


def generated(model, batch, **options):
    """The tokens, and the scores that each was chosen by: an untrained model may always choose the same."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    output = model.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True, output_logits=True, **options)
    return output["sequences"], output["logits"]


def assert_generates_alike(model, batch, caches=CACHES):
    for beams in (1, 2):
        expected = generated(model.eval(), batch, num_beams=beams, use_cache=False)
        for name, options in caches.items():
            actual = generated(model, batch, num_beams=beams, use_cache=True, **options)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=f"a {name} cache changes the text")


def macs(model, batch):
    with torch.no_grad(), attention_written_out(), FlopCounterMode(display=False) as counter:
        model.eval()(**batch)
    return counter.get_total_flops() // 2


def fit(module, callbacks, batches, validation, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, max_epochs=1, **quiet, **options)
    trainer.fit(module.train(), *(DataLoader(each, batch_size=None) for each in (batches, validation)))
    return trainer


def check_fit(name):
    """A record whose "result" is "pass". Anything else raises."""
    pl.seed_everything(0, verbose=False)
    build, batch_of = SEQUENCES[name]
    module, batch, started = Trained(build()), batch_of(2), time.process_time()
    dense = macs(module.model, batch)
    callbacks = [prunekit.AutoPruningCallback(keep=KEEP), prunekit.DistillationCallback()]
    trainer = fit(module, callbacks, [batch_of(8) for _ in range(12)], [batch])
    record = {"model": name, "seconds": round(time.process_time() - started, 1)}
    record["macs"] = round(macs(module.model, batch) / dense, 5)
    assert 0.75 * KEEP <= record["macs"] <= KEEP, f"{record['macs']:.2%} of the MACs are left"
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        trainer.save_checkpoint(file := Path(folder) / "last.ckpt")
        reloaded = prunekit.load_pruned(build(), file).eval()
        assert torch.equal(reloaded(**batch)["logits"], module(**batch)["logits"]), "the reload differs"
    if can_generate(reloaded):
        for model in (module.model, reloaded):
            assert_generates_alike(model, batch)
    return record | {"result": "pass"}
