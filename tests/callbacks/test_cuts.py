"""Cuts beyond width during a fit: optimizers, averages, distillation, resumes and reports follow them."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BaseFinetuning, ModelCheckpoint, WeightAveraging
from torch import nn

from prunekit import AutoPruningCallback, DistillationCallback, FLOPsReportCallback, Plan, Term, count, load_pruned
from prunekit.losses import RelativeMSE
from tests.residual import CASES, Task, Transformer, batches, conv_net, images

TEST = images(8, seed=9)


def fit(module, callbacks, epochs=3, ckpt_path=None, **options):
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, **options}
    has_saver = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = pl.Trainer(max_epochs=epochs, callbacks=callbacks, enable_checkpointing=has_saver, **options)
    trainer.fit(module.train(), batches(), batches(32, seed=2), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("start_step", [0, 8])
@pytest.mark.parametrize("kind", CASES)
def test_a_distilled_and_averaged_run_resumes_to_the_same_model_and_reports_its_cost(kind, start_step, tmp_path):
    build, keep = CASES[kind]

    def run(ckpt_path=None):
        pruning = AutoPruningCallback(keep, cuts=(kind,), start_step=start_step, samples=64)
        saver, report = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), FLOPsReportCallback()
        callbacks = [pruning, DistillationCallback(teacher=build()), WeightAveraging(), report, saver]
        trainer = fit(module := Task(build()), callbacks, ckpt_path=ckpt_path)
        held = [parameter for group in trainer.optimizers[0].param_groups for parameter in group["params"]]
        assert list(map(id, held)) == list(map(id, module.parameters()))
        assert Plan.of(module).edits
        assert {"depth": "residual branch"}.get(kind, kind) in str(pruning.verdict)
        dense, cut = count(build(), TEST[:1]), count(module.eval(), TEST[:1])
        assert (report.report.dense.flops, report.report.pruned.flops) == (dense.flops, cut.flops)
        assert (report.report.dense.params, report.report.pruned.params) == (dense.params, cut.params)
        return module

    whole = run()
    for epoch in (0, 1):
        torch.testing.assert_close(run(tmp_path / f"epoch={epoch}.ckpt").state_dict(), whole.state_dict())
    torch.testing.assert_close(load_pruned(build(seed=3), tmp_path / "epoch=2.ckpt")(TEST), whole(TEST))


@pytest.mark.parametrize("kind", CASES)
def test_the_default_teacher_is_dense_and_resumes(kind, tmp_path):
    build, keep = CASES[kind]
    modules = []
    for ckpt_path in (None, tmp_path / "epoch=0.ckpt"):
        distillation, saver = DistillationCallback(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        modules.append(Task(build()))
        pruning = AutoPruningCallback(keep, cuts=(kind,), start_step=0, samples=64)
        fit(modules[-1], [pruning, distillation, saver], 2, ckpt_path)
        teacher = torch.load(saver.best_model_path)["callbacks"][distillation.state_key]["teacher"]
        torch.testing.assert_close(teacher, Task(build()).state_dict())
    torch.testing.assert_close(*(module.state_dict() for module in modules))


@pytest.mark.parametrize(("build", "path"), [(conv_net, "net.1.1.first"), (Transformer, "net.blocks.1")])
def test_what_the_users_own_term_compares_keeps_its_place_and_its_tokens(build, path):
    module, distillation = Task(build()), DistillationCallback([Term(path, path, RelativeMSE(), name="own")])
    trainer = fit(module, [AutoPruningCallback(0.7, start_step=0, samples=64), distillation], 1)
    assert not any(key.startswith(("net.1.1.", "net.blocks.0.p", "net.blocks.1.p")) for key in Plan.of(module).edits)
    assert any("own" in name and value > 0 for name, value in trainer.callback_metrics.items())


class WithAverage(Task):
    def __init__(self, net, as_module):
        super().__init__(net)
        self.average = copy.deepcopy(net).requires_grad_(False) if as_module else copy.deepcopy(net.state_dict())

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0)

    def on_train_batch_end(self, *_):
        average = self.average.state_dict() if isinstance(self.average, nn.Module) else self.average
        for old, new in zip(average.values(), self.net.state_dict().values(), strict=True):
            old.copy_(new)


@pytest.mark.parametrize(("as_module", "start_step", "keeps_keys"), [(1, 0, True), (0, 0, True), (1, 3, False)])
def test_the_users_own_average_stays_equal_to_the_network(as_module, start_step, keeps_keys):
    module = WithAverage(conv_net(), as_module)
    fit(module, [AutoPruningCallback(0.6, start_step=start_step, samples=64)], 2)
    torch.testing.assert_close(module.average.state_dict() if as_module else module.average, module.net.state_dict())
    assert (module.net.state_dict().keys() == conv_net().state_dict().keys()) == keeps_keys


class CountsBlocks(Task):
    """Its metric falls by 1 with each block that is removed."""

    def validation_step(self, batch, batch_idx):
        self.log("blocks", float(sum(not isinstance(block, nn.Identity) for block in self.net[1])))


def test_max_drop_brings_a_removed_block_back_and_its_checkpoint_resumes(tmp_path):
    def callbacks():
        limit = {"monitor": "blocks", "mode": "max", "max_drop": 1}
        return [AutoPruningCallback(**limit, cuts=("depth",), start_step=0, samples=64), ModelCheckpoint(tmp_path)]

    module, (pruning, saver) = CountsBlocks(conv_net(idle=(2,))), callbacks()
    trainer = fit(module, [pruning, saver], 12)
    assert [isinstance(block, nn.Identity) for block in module.net[1]] == [False, False, True, False]
    assert min(share for _, share in pruning.history) < pruning.history[-1][1] == pruning.verdict.kept
    assert list(map(id, trainer.optimizers[0].param_groups[0]["params"])) == list(map(id, module.parameters()))
    torch.testing.assert_close(load_pruned(conv_net(), saver.best_model_path)(TEST), module.eval()(TEST))
    fit(resumed := CountsBlocks(conv_net()), callbacks(), 13, saver.best_model_path)
    assert Plan.of(resumed).edits == Plan.of(module).edits


class GroupForEachLayer(Task):
    def configure_optimizers(self):
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear)]
        optimizer = torch.optim.Adam({"params": x.parameters(), "lr": 1e-3 * 0.8**n} for n, x in enumerate(layers))
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)]


class HeadFirst(Task):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[4].parameters())


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        """Nothing, since a resumed run would leave it frozen."""

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 0:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer)


@pytest.mark.parametrize(("task", "others"), [(GroupForEachLayer, []), (HeadFirst, [Unfreezing])])
def test_optimizer_groups_that_were_made_for_the_dense_model_resume(task, others, tmp_path):
    modules = task(conv_net()), task(conv_net())
    for module, ckpt_path in zip(modules, (None, tmp_path / "epoch=0.ckpt"), strict=True):
        pruning = AutoPruningCallback(0.6, cuts=("depth",), start_step=1, samples=32)
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        fit(module, [pruning, saver, *(build() for build in others)], 2, ckpt_path)
        assert isinstance(module.net[1][1], nn.Identity)
    torch.testing.assert_close(*(module.state_dict() for module in modules))


def test_a_block_that_the_loss_reaches_into_stays():
    class Regularised(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.net[1][1].norm.eps

    fit(module := Regularised(conv_net()), [AutoPruningCallback(0.6, start_step=0, samples=32)], 1)
    assert [isinstance(block, nn.Identity) for block in module.net[1][1:3]] == [False, True]


def test_a_block_that_validation_reaches_into_stays():
    class Watched(Task):
        def validation_step(self, batch):
            self.log("norm", self.net[1][1].first.weight.norm() + self.net(batch[0]).mean())

    fit(module := Watched(conv_net()), [AutoPruningCallback(0.6, start_step=0, samples=32)], 1)
    assert [isinstance(block, nn.Identity) for block in module.net[1][1:3]] == [False, True]


def test_a_hook_that_reaches_into_a_removed_block_is_told_what_to_exclude():
    class Logging(Task):
        def on_train_epoch_end(self):
            self.log("norm", self.net[1][1].first.weight.norm())

    with pytest.raises(AttributeError, match=r"exclude=\['net.1.1'\]"):
        fit(Logging(conv_net()), [AutoPruningCallback(0.6, start_step=0, samples=32)], 1)
