import json
import os
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import prunekit
from prunekit.errors import CheckpointError, ConfigError
from prunekit.utils.files import atomic_path, write_text
from tests.checkpoint.test_loading import OnTheHub, X, pruned
from tests.modules import Classifier, Residual, fit


@pytest.fixture
def remote():
    """A store in memory. Nothing may land in the local folder."""
    system = fsspec.filesystem("memory")
    yield system
    if system.exists("/bucket"):
        system.rm("/bucket", recursive=True)
    assert not list(Path().glob("memory*"))


def test_a_run_that_is_stored_remotely_is_reported_loaded_and_taught_from(remote):
    module, best = Classifier(), ModelCheckpoint("memory://bucket/run")
    pruner = prunekit.GroupFisherPruningCallback(interval=1, end_step=2, round_to=1)
    fit(module, pruner, best, prunekit.FLOPsReportCallback(dirpath="memory://bucket/report/"), max_epochs=1)
    assert sorted(remote.ls("/bucket/report", detail=False)) == [f"/bucket/report/report.{s}" for s in ("html", "json")]
    assert (
        json.loads(remote.cat("/bucket/report/report.json"))["pruned"]["params"] == prunekit.count(module.net, X).params
    )
    expected = module.net.eval()(X)
    assert torch.equal(prunekit.load_pruned(Residual(), best.best_model_path).eval()(X), expected)
    terms = [prunekit.Term("fc", "fc", nn.MSELoss())]
    assert torch.equal(
        prunekit.Distiller(Residual(), terms, teacher_checkpoint=best.best_model_path).teacher(X), expected
    )


def test_plans_exports_and_folders_go_to_urls_and_come_back(remote):
    model = pruned(OnTheHub())
    prunekit.Plan.of(model).save("memory://bucket/plan.json")
    assert prunekit.Plan.load("memory://bucket/plan.json") == prunekit.Plan.of(model)
    prunekit.export(model, X, "memory://bucket/deep/net.safetensors")
    model.save_pretrained("local")
    remote.put("local", "/bucket/folder", recursive=True)
    for given, url in ((OnTheHub(), "memory://bucket/deep/net.safetensors"), (OnTheHub, "memory://bucket/folder")):
        assert torch.equal(prunekit.load_pruned(given, url).eval()(X), model(X))


def test_a_bad_url_is_named(remote):
    with pytest.raises(CheckpointError, match=r"no checkpoint file at memory://bucket/gone\.ckpt"):
        prunekit.load_pruned(Residual(), "memory://bucket/gone.ckpt")
    with pytest.raises(ConfigError, match=r"cannot open nosuch://bucket/plan\.json"):
        prunekit.Plan().save("nosuch://bucket/plan.json")


def test_a_failed_write_leaves_the_remote_file_whole(remote):
    def write():
        with atomic_path("memory://bucket/file") as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    write_text("memory://bucket/file", "old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert remote.cat("/bucket/file") == b"old"


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(exists):
    Path("store").mkdir()
    if exists:
        Path("store/blob").touch(0o600)
    Path("net.safetensors").symlink_to("store/blob")
    prunekit.export(model := pruned(Residual()), X, "net.safetensors")
    assert Path("net.safetensors").readlink() == Path("store/blob")
    assert torch.equal(prunekit.load_pruned(Residual(), "net.safetensors").eval()(X), model(X))
    assert os.listdir("store") == ["blob"]
    assert not exists or Path("store/blob").stat().st_mode & 0o777 == 0o600


def test_a_pipe_gets_the_content_and_stays_a_pipe():
    os.mkfifo("pipe")
    writer = threading.Thread(target=write_text, args=("pipe", "text"))
    writer.start()
    assert Path("pipe").read_text() == "text"
    writer.join()
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("name", ["a::b.json", "what?.json", "[0]*.json", "file://{}/url.json"])
def test_odd_local_names_are_taken_as_they_are(name):
    prunekit.Plan(input_shapes=[[1]]).save(path := name.format(Path.cwd()))
    assert os.listdir() == [name.rpartition("/")[2]]
    assert prunekit.Plan.load(path).input_shapes == [[1]]


class WithoutTransactions(MemoryFileSystem):
    """Refuses them as the Hugging Face hub's file system does."""

    protocol = "nocommit"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("nocommit://"))

    def _open(self, path, mode="rb", autocommit=True, **kwargs):
        if not autocommit:
            raise NotImplementedError("Transactional commits are not supported.")
        return super()._open(path, mode, **kwargs)


def test_a_store_without_transactions_is_written_to(remote):
    fsspec.register_implementation("nocommit", WithoutTransactions)
    prunekit.export(model := pruned(Residual()), X, url := "nocommit://bucket/net.safetensors")
    assert torch.equal(prunekit.load_pruned(Residual(), url).eval()(X), model(X))
