"""Distillation in the same fit as a pruner."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn import functional as F

import prunekit
from prunekit import Delivery, DistillationCallback, GroupFisherPruningCallback, RestorePrunedCallback, Term
from prunekit.connectors import ConvConnector, NormConnector
from prunekit.losses import FeatureMSE, FGDLoss, KLDivergence
from tests.distill.support import Plain, assert_clean, assert_same, boxes, fit, loader, seeded
from tests.distill.test_callback import Manual
from tests.distill.test_ddp import fit_on_two_ranks
from tests.distill.test_detectors import detection_batch, detector
from tests.distill.test_resume import adamw
from tests.modules import StopAt


def fisher(end_step=6, **options):
    return GroupFisherPruningCallback(keep=0.4, interval=2, end_step=end_step, round_to=1, **options)


def lasso(**options):
    return prunekit.LassoPruningCallback(keep=0.4, samples=8, round_to=1, **options)


def distillation(seed=0, **options):
    torch.manual_seed(seed)
    terms = [
        Term("net.fc", "net.fc", KLDivergence()),
        Term("net.body", "net.body", FGDLoss(8, lambda_=1e-3), loss_args=boxes),
        Term("net.norm", "net.norm", FeatureMSE(), student_connectors=[NormConnector(8), ConvConnector(8, 8)]),
    ]
    return DistillationCallback(terms, **options)


@pytest.mark.parametrize("make_pruner", [fisher, lasso])
def test_term_compares_with_the_dense_teachers_kept_channels(make_pruner):
    def check(trainer, module, batch, _):
        if trainer.global_step == 7:
            kept = pruner.plan.kept["net.body.weight"][0]
            assert len(kept) < 8
            dense = Plain(norm=False).net.features(batch[0])
            expected.append(F.mse_loss(module.net.features(batch[0]), dense[:, kept]))

    module, pruner, expected = Plain(norm=False), make_pruner(exclude=["net.stem"]), []
    callback = DistillationCallback([Term("net.body", "net.body", FeatureMSE(), name="maps")])
    trainer = fit(module, callback, pruner, pl.callbacks.LambdaCallback(on_train_batch_start=check))
    assert trainer.callback_metrics["maps"].item() == pytest.approx(expected[0].item())
    assert_clean(module)


@pytest.mark.parametrize("make_pruner", [fisher, lasso])
def test_order_of_the_callbacks_makes_no_difference_and_connectors_shrink(make_pruner):
    first, second, callback = Plain(), Plain(), distillation()
    fit(first, make_pruner(), callback)
    fit(second, distillation(), make_pruner())
    assert_same(first, second, 0)
    assert callback.terms[1].loss.teacher_context.expand.out_features == first.net.body.out_channels
    assert callback.terms[2].student_connectors[1].in_channels == first.net.stem.out_channels
    assert first.net.stem.out_channels * first.net.body.out_channels < 64


@pytest.mark.parametrize("variant", ["manual", "averaged", pytest.param("compiled", marks=pytest.mark.slow)])
def test_way_of_training_changes_neither_the_plan_nor_the_weights(variant):
    plain, module, pruners = Plain(), Manual() if variant == "manual" else Plain(), [fisher(), fisher()]
    fit(plain, pruners[0], distillation())
    others = [pl.callbacks.WeightAveraging(avg_fn=lambda _, new, count: new)] * (variant == "averaged")
    fit(
        torch.compile(module, backend="eager") if variant == "compiled" else module, pruners[1], distillation(), *others
    )
    assert pruners[0].plan.kept == pruners[1].plan.kept
    assert_same(module, plain)


def test_delivered_features_keep_their_width_and_the_rest_is_pruned():
    module = Plain(norm=False)
    callback = DistillationCallback(distillation().terms[:2], deliveries=[Delivery("net.stem", "net.stem")])
    fit(module, callback, GroupFisherPruningCallback(keep=0.7, interval=2, end_step=4, round_to=1))
    assert module.net.stem.out_channels == module.net.body.in_channels == 8 > module.net.body.out_channels


@pytest.mark.filterwarnings("ignore:.*before the budget")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_fisher_scores_come_from_the_task_loss_and_the_update_from_the_total(accumulate):
    def one_step(*callbacks):
        module = Plain()
        fit(module, *callbacks, StopAt(1), accumulate_grad_batches=accumulate, max_epochs=6)
        return module

    def terms():
        return DistillationCallback([Term("net.fc", "fc", KLDivergence(), 20)], teacher=Plain(seed=9).net)

    alone, beside = fisher(), fisher()
    one_step(alone)
    assert_same(one_step(beside, terms()), one_step(terms()))
    assert alone.pruner.selection.scores.sums.any()
    torch.testing.assert_close(
        beside.pruner.selection.scores.sums, alone.pruner.selection.scores.sums, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("make_pruner", [fisher, lasso])
@pytest.mark.parametrize(("epoch", "stop_step"), [(0, None), (1, None), (0, 3), (0, 5)])
def test_resume_with_a_pruner_matches_the_unbroken_run(make_pruner, epoch, stop_step):
    whole, unbroken, pruners = Plain(0, adamw), distillation(0, stop_step=stop_step), [make_pruner(), make_pruner()]
    fit(whole, pruners[0], unbroken, ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=3)
    module, callback = Plain(1, adamw), distillation(1, stop_step=stop_step)
    fit(module, callback, pruners[1], ckpt_path=f"epoch={epoch}.ckpt", max_epochs=3)
    assert pruners[0].plan.kept == pruners[1].plan.kept
    assert_same(module, whole)
    assert_same(callback.state_dict()["modules"], unbroken.state_dict()["modules"])


@pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint")
def test_pruned_checkpoint_resumes_without_the_pruner_and_without_distillation():
    whole, distilled, plain = Plain(0, adamw), Plain(1, adamw), Plain(2, adamw)
    fit(whole, fisher(), distillation(), ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=3)
    fit(distilled, RestorePrunedCallback(), distillation(1), ckpt_path="epoch=1.ckpt", max_epochs=3)
    assert_same(distilled, whole)
    assert fit(plain, RestorePrunedCallback(), ckpt_path="epoch=1.ckpt", max_epochs=3).global_step == 12
    assert plain.net.body.weight.shape == whole.net.body.weight.shape


def test_pruned_checkpoint_serves_as_a_teacher():
    pruned, batch = Plain(), next(iter(loader()))[0]
    fit(pruned, fisher()).save_checkpoint("pruned.ckpt")
    teacher = prunekit.Distiller(Plain(1), distillation().terms[:1], teacher_checkpoint="pruned.ckpt").teacher
    torch.testing.assert_close(teacher.net(batch), pruned.net.eval()(batch))


def test_two_ranks_prune_and_distil_alike():
    module = Plain()
    saved = fit_on_two_ranks(module, distillation(), fisher(4), max_epochs=6, strategy="ddp_fork")
    assert saved["modules"]["2.1.weight"].shape[1] == module.net.stem.out_channels
    assert module.net.body.weight.numel() < 8 * 8 * 9


def test_fgd_follows_the_pruned_fpn_of_a_detector():
    class Detector(Plain):
        def training_step(self, batch, batch_idx):
            return sum(self.net(*batch).values())

    module, fgd = Detector(optimizer=adamw), FGDLoss(16)
    module.net = seeded(0, detector, min_size=32)
    pruner = GroupFisherPruningCallback(keep=0.1, interval=1, end_step=2, round_to=4)
    callback = DistillationCallback([Term("net.backbone.fpn", "net.backbone.fpn", fgd, name="fgd")])
    data = torch.utils.data.DataLoader([detection_batch()] * 3, batch_size=None, collate_fn=lambda batch: batch)
    trainer = fit(module, pruner, callback, data=data, max_epochs=1)
    assert fgd.student_context.pool.in_features == module.net.backbone.fpn.layer_blocks[0][0].out_channels < 16
    assert 0 < trainer.callback_metrics["fgd"] < float("inf")
