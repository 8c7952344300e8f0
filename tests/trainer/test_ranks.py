"""Two gloo ranks, forked, since a fresh interpreter takes seconds to start."""

import copy
import datetime
import threading

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from pytorch_lightning.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import prunekit
from prunekit.errors import DataError, TrainingError, UnsupportedError
from prunekit.utils.ranks import Ranks
from tests import residual
from tests.modules import Residual, dataset, fit, trainer
from tests.trainer.ddp_runs import SaveEachRank, module
from tests.trainer.test_wiring import Scheduled, assert_twin_on, fisher

X, Y = dataset(8).tensors


def on_two_ranks(work, *arguments):
    """Each rank's result of `work(rank, *arguments)`."""

    def main(rank):
        timeout = datetime.timedelta(seconds=200)
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2, timeout=timeout)
        torch.save(work(rank, *arguments), f"result-{rank}.pt")
        dist.barrier()
        dist.destroy_process_group()

    mp.start_processes(main, nprocs=2, start_method="fork")
    return [torch.load(f"result-{rank}.pt") for rank in range(2)]


def plain_loop(model, rows=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with prunekit.GroupFisherPruner(model, X, interval=3, end_step=6, round_to=1) as pruner:
        for _ in range(9):
            F.cross_entropy(model(X[rows]), Y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            pruner.step(optimizer)
    return pruner.model.state_dict(), pruner.plan.kept


def plain_loops(rank):
    results, reductions, rows = [], [], slice(rank, None, 2)
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        model = DistributedDataParallel(module().net, **options)
        if not options:
            model.register_comm_hook(None, lambda group, bucket: reductions.append(1) or allreduce_hook(group, bucket))
        results.append(plain_loop(model, rows))
    assert len(reductions) == 9

    model = DistributedDataParallel(module().net, process_group=dist.new_group([0, 1]))
    with pytest.raises(UnsupportedError, match="process group of its own"):
        plain_loop(model, rows)
    assert not prunekit.Plan.of(model.module).kept
    return results


def test_plain_pruner_on_a_ddp_model_equals_one_process_with_the_whole_batch():
    weights, kept = plain_loop(module().net)
    for results in on_two_ranks(plain_loops):
        for actual in results:
            assert actual[1] == kept != {}
            torch.testing.assert_close(actual[0], weights, atol=1e-4, rtol=0)


def errors_of(rank):
    def fail(error):
        raise error

    seen = []
    for error in (DataError("no images"), MemoryError("out of memory"), OSError("held", threading.Lock())):
        with pytest.raises((type(error), TrainingError)) as caught:
            Ranks.everyone().from_first(fail, error)
        seen.append(f"{caught.type.__name__}: {caught.value}")
    with pytest.raises((ValueError, TrainingError), match="process group has not been initialized"):
        Ranks.everyone().from_first(dist.barrier)
    return [*seen, Ranks.everyone().from_first(lambda: f"from rank {rank}")]


def test_any_error_on_rank_zero_reaches_the_other_rank_with_its_cause():
    first, second = on_two_ranks(errors_of)
    assert first[:2] == ["DataError: no images", "MemoryError: out of memory"]
    assert second[:2] == ["DataError: no images", "TrainingError: Rank 0 failed with MemoryError: out of memory"]
    assert second[2].startswith("TrainingError: Rank 0 failed with OSError: [Errno held]")  # it cannot be pickled
    assert first[3] == second[3] == "from rank 0"


class Gathers(Scheduled):
    """Rank 0 alone runs `test_step` on a copy, to see which layers it uses."""

    def test_step(self, batch, batch_idx):
        return self.all_gather(self.net(batch[0]))


def test_wiring_that_only_rank_one_takes_before_the_first_cut_is_merged():
    module = Gathers(lambda self: "skip" if self.global_rank == 1 and self.global_step == 2 else "plain")
    dense = copy.deepcopy(module.net)
    fit(module, fisher(keep=0.7), max_steps=10, strategy="ddp_fork", devices=2)
    assert prunekit.count(module.net, X).flops <= 0.7 * prunekit.count(dense, X).flops
    assert_twin_on(["skip", "plain"], module, dense)


class AveragesOnRankZero(pl.LightningModule):
    def __init__(self):
        super().__init__()
        net = Residual()
        self.ema, self.net = copy.deepcopy(net).requires_grad_(False), net

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.05)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            for average, parameter in zip(self.ema.parameters(), self.net.parameters(), strict=True):
                average.lerp_(parameter, 0.5)

    def on_train_end(self):
        torch.save([list(net.parameters()) for net in (self.net, self.ema)], f"rank-{self.global_rank}.pt")


@pytest.mark.parametrize("start_step", [0, 2])
def test_average_that_only_rank_zero_updates_shrinks_on_both_ranks(start_step):
    pruner = prunekit.LassoPruningCallback(keep=0.5, samples=16, round_to=1, start_step=start_step)
    fit(module := AveragesOnRankZero(), pruner, max_steps=6, strategy="ddp_fork", devices=2)
    (first, first_average), (second, second_average) = (torch.load(f"rank-{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert [x.shape for x in first_average] == [x.shape for x in second_average] == [x.shape for x in first]
    assert prunekit.count(module.ema, X).flops <= 0.5 * prunekit.count(Residual(), X).flops


def test_both_ranks_remove_the_same_branches_and_merge_the_same_tokens():
    pruner = prunekit.AutoPruningCallback(0.15, cuts=("depth", "tokens"), start_step=0, samples=32)
    strategy = DDPStrategy(start_method="fork", timeout=datetime.timedelta(seconds=100))
    fitting = trainer(pruner, SaveEachRank("rank"), max_steps=3, strategy=strategy, devices=2)
    fitting.fit(task := residual.Task(residual.Transformer()).train(), residual.batches())
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"rank-{rank}.pt")[0], task.state_dict(), atol=0, rtol=0)
    assert {key.rpartition("_")[2] for key in prunekit.Plan.of(task).edits} == {"removed", "merged"}
