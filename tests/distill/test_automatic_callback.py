"""`DistillationCallback()` in a Trainer: beside pruners, resumed, and on two ranks."""

import copy
import pickle

import pytest
import timm
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from prunekit import AutoPruningCallback, DistillationCallback, LassoPruningCallback, PrunekitError, Term
from prunekit.losses import KLDivergence, RelativeMSE
from prunekit.surgery import resize
from tests.distill.support import Plain, assert_clean, assert_same, fit, seeded, two_terms
from tests.distill.test_callback import Manual, scaled_fp16
from tests.distill.test_ddp import fit_on_two_ranks
from tests.distill.test_pruning import fisher, lasso
from tests.distill.test_resume import adamw


@pytest.mark.parametrize("build", [Plain, Manual])
def test_fit_equals_the_chosen_terms_written_by_hand(build):
    class ByHand(Plain):
        def training_step(self, batch, batch_idx):
            features = self.net.features(batch[0])
            logits = self.net.classify(features.clone())
            loss = F.cross_entropy(logits, batch[1])
            if self.global_step == 0:
                return loss
            target = teacher.features(batch[0])
            kl = F.kl_div(
                (logits / 4).log_softmax(1), (teacher.classify(target.clone()) / 4).softmax(1), reduction="sum"
            )
            power = (features.square() + target.square()).mean().detach()
            return loss + weights[0] * 16 * kl / len(logits) + weights[1] * F.mse_loss(features, target) / power

    module, callback, oracle = build(), DistillationCallback(), ByHand()
    logged = fit(module, callback).callback_metrics
    assert callback.names == ["distill_net.fc", "distill_net.body"]
    assert all(logged[name] > 0 for name in callback.names)
    teacher, weights = Plain().net.eval().requires_grad_(False), [term.weight for term in callback.terms]
    fit(oracle)
    assert_same(module, oracle)
    assert_clean(module)


@pytest.mark.parametrize(
    "make_pruner",
    [fisher, lambda: AutoPruningCallback(0.3, samples=8, round_to=1, start_step=0)],
    ids=["fisher", "auto"],
)
def test_order_and_resume_make_no_difference_beside_a_pruner(make_pruner):
    whole, unbroken = Plain(0, adamw), DistillationCallback()
    fit(whole, make_pruner(), unbroken, ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=3)
    assert whole.net.body.weight.numel() < Plain().net.body.weight.numel()
    assert "DistillationCallback[automatic]" in torch.load("epoch=0.ckpt", weights_only=True)["callbacks"]
    for seed, file in ((0, None), (1, "epoch=0.ckpt")):
        module, callback = Plain(seed, adamw), DistillationCallback()
        fit(module, callback, make_pruner(), ckpt_path=file, max_epochs=3)
        assert_same(module, whole, 0)
        assert [term.weight for term in callback.terms] == [term.weight for term in unbroken.terms]


@pytest.mark.parametrize("pruners", [list, lambda: [fisher()]], ids=["alone", "fisher"])
def test_frozen_features_get_no_term(pruners):
    module, callback = Plain(), DistillationCallback()
    module.net.requires_grad_(False).fc.requires_grad_(True)
    fit(module, callback, *pruners())
    assert callback.names == ["distill_net.fc"]


def test_resume_with_other_terms_is_refused():
    fit(Plain(), DistillationCallback(), max_steps=2).save_checkpoint("last.ckpt")
    with pytest.raises(PrunekitError, match=r"automatic.*same terms"):
        fit(Plain(), DistillationCallback([Term("net.fc", "net.fc", KLDivergence())]), ckpt_path="last.ckpt")


def test_ranks_take_one_choice():
    class Uneven(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1 + self.global_rank)

        def on_train_end(self):
            torch.save([term.weight for term in self.trainer.callbacks[0].terms], f"weights{self.global_rank}.pt")

    fit_on_two_ranks(Uneven(), DistillationCallback(), lasso(), max_epochs=3, strategy="ddp_fork")
    assert torch.load("weights0.pt") == torch.load("weights1.pt") != []


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"precision": "bf16-true"},
        lambda: {"precision": "bf16-mixed"},
        scaled_fp16,
        lambda: {"accumulate_grad_batches": 2},
    ],
    ids=["bf16-true", "bf16", "fp16", "accumulation"],
)
def test_precision_and_accumulation_leave_the_choice_alone(options):
    callback = DistillationCallback(teacher=Plain(3))
    fit(Plain(), callback, max_epochs=1, **options())
    assert [(type(term.loss), term.weight) for term in callback.terms] == [(KLDivergence, pytest.approx(1, rel=0.05))]


@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"overfit_batches": 2, "max_epochs": 3}], ids=str)
@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.filterwarnings("ignore:.*overfit")
def test_trial_runs_work(options, automatic):
    callback = DistillationCallback() if automatic else DistillationCallback(two_terms()[:1], teacher=Plain(1).net)
    trainer = fit(Plain(), lasso(), callback, **options)
    assert trainer.global_step == (1 if "fast_dev_run" in options else 6)
    assert set(callback.names) <= trainer.callback_metrics.keys()


def test_one_callback_chooses_again_for_another_model_and_pickles():
    callback, other = DistillationCallback(), Plain()
    fit(Plain(), callback, lasso(), max_steps=3)
    other.net = nn.Sequential(nn.Flatten(), nn.Linear(108, 4))
    fit(other, callback := pickle.loads(pickle.dumps(callback)), max_steps=2)
    assert callback.names == ["distill_net.1"]


class Glued(Plain):
    """Mixup, and code between the calls."""

    def training_step(self, batch, batch_idx):
        x = torch.lerp(batch[0], batch[0].flip(0), torch.rand(()))
        self.logits = self.net.fc(self.net.body(self.net.stem(x).relu()).mean((2, 3)))
        self.log("epoch_seen", float(self.trainer.current_epoch))
        self.x = x
        return F.cross_entropy(self.logits, batch[1])


@pytest.mark.filterwarnings("error::prunekit.PrunekitWarning")
def test_teacher_runs_the_whole_step_on_the_students_input_where_code_lies_between_the_calls():
    module, callback, dense = Glued(norm=False), DistillationCallback(), Plain(norm=False).net
    trainer = fit(module, callback, ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    target = dense.fc(dense.body(dense.stem(module.x).relu()).mean((2, 3)))
    expected = callback.terms[0].weight * KLDivergence(4)(module.logits, target)
    assert trainer.callback_metrics["distill_net.fc"].item() == pytest.approx(expected.item())
    resumed = fit(Glued(1, norm=False), DistillationCallback(), ckpt_path="epoch=0.ckpt")
    assert resumed.callback_metrics["distill_net.fc"] > 0


def test_terms_follow_a_pruner_that_puts_a_wider_model_back():
    def meddle(trainer, module, batch, _):
        if trainer.global_step == 2:
            saved.append((copy.deepcopy(module.net), pruner.plan.kept["net.body.weight"][0]))
        if trainer.global_step == 7:
            earlier, kept = saved[0]
            assert module.net.body.out_channels < len(kept) < 8
            shapes = {key: value.shape for key, value in earlier.state_dict().items()}
            resize(module.net, shapes)
            module.net.load_state_dict(earlier.state_dict())
            target = Plain(norm=False).net.features(batch[0])[:, kept]
            saved.append(RelativeMSE()(earlier.features(batch[0]), target))

    saved, callback, pruner = [], DistillationCallback(), fisher(exclude=["net.stem"])
    trainer = fit(Plain(norm=False), callback, pruner, LambdaCallback(on_train_batch_start=meddle))
    assert trainer.callback_metrics["distill_net.body"].item() == pytest.approx(
        callback.terms[1].weight * saved[1].item()
    )


@pytest.mark.parametrize(("keep", "cuts_embedding"), [(0.6, False), (0.15, True)])
def test_tokens_are_compared_at_the_kept_channels(keep, cuts_embedding):
    def vit():
        return seeded(0, timm.models.VisionTransformer, 6, 2, embed_dim=16, depth=1, num_heads=4, num_classes=4)

    def check(trainer, module, batch, _):
        if trainer.global_step == 3:
            kept = pruner.plan.kept["net.norm.weight"][0] if cuts_embedding else list(range(16))
            ours, theirs = module.net.forward_features(batch[0]), vit().forward_features(batch[0])[:, :, kept]
            expected.append(((ours - theirs).square().sum(2) / (ours.square() + theirs.square()).sum(2)).mean())

    module, expected, callback = Plain(), [], DistillationCallback()
    module.net, pruner = vit(), LassoPruningCallback(keep=keep, samples=8, round_to=1)
    trainer = fit(module, pruner, callback, LambdaCallback(on_train_batch_start=check), max_epochs=1)
    assert not pruner.plan.is_empty
    assert (len(module.net.norm.weight) < 16) == cuts_embedding
    assert trainer.callback_metrics["distill_net.norm"].item() == pytest.approx(
        callback.terms[1].weight * expected[0].item()
    )


@pytest.mark.parametrize("file", [None, "epoch=0.ckpt"])
def test_teacher_is_the_model_as_it_is_at_the_pruners_start_step(file):
    def callbacks():
        return AutoPruningCallback(0.5, samples=8, round_to=1, start_step=5), DistillationCallback()

    def keep_teacher(trainer, *_):
        teachers.append(copy.deepcopy(distillation.teacher.net))

    fit(alone := Plain(0, adamw), max_steps=5)
    fit(Plain(0, adamw), *callbacks(), ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=2)
    (pruner, distillation), teachers = callbacks(), []
    fit(Plain(0, adamw), pruner, distillation, LambdaCallback(on_train_end=keep_teacher), max_epochs=2, ckpt_path=file)
    assert pruner.done
    assert distillation.terms
    assert_same(teachers[0], alone.net, 0)
