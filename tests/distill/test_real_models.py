"""Terms on what real models and real runs bring: masks, large maps, returned losses, wrappers, and second fits."""

from dataclasses import dataclass

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.distributions import Bernoulli, kl_divergence
from torch.nn import functional as F

from prunekit import DistillationCallback, Distiller, PrunekitError, PrunekitWarning, Tap, Term
from prunekit.losses import CWDLoss, DISTLoss, DKDLoss, FeatureMSE, KLDivergence, RelativeMSE, SigmoidKLDivergence
from tests.distill.support import Net, Plain, assert_same, big_teacher, fit, loader, make_trainer, two_terms
from tests.distill.test_pruning import distillation, lasso
from tests.distill.test_resume import adamw


@pytest.mark.parametrize("shape", [(2, 1, 5, 5), (4, 1), (2, 1, 3, 3, 3)])
@pytest.mark.parametrize("loss", [KLDivergence(), DISTLoss(), lambda *pair: DKDLoss()(*pair, torch.zeros(4).long())])
def test_softmax_over_one_channel_is_refused_and_the_sigmoid_loss_is_named(loss, shape):
    with pytest.raises(PrunekitError, match="SigmoidKLDivergence"):
        loss(torch.randn(shape), torch.randn(shape))


@pytest.mark.parametrize("shape", [(2, 1, 5, 5), (4, 7), (4,)])
def test_sigmoid_loss_is_the_divergence_of_bernoulli_distributions(shape):
    student, teacher = torch.randn(shape, requires_grad=True), 3 * torch.randn(shape)
    loss = SigmoidKLDivergence(tau=2)(student, teacher)
    expected = 4 * kl_divergence(Bernoulli(logits=teacher / 2), Bernoulli(logits=student / 2)).mean()
    torch.testing.assert_close(
        [loss, *torch.autograd.grad(loss, student)], [expected, *torch.autograd.grad(expected, student)]
    )


def test_new_losses_stay_finite_on_huge_and_on_zero_values():
    student = torch.tensor([[0.0, 0], [6e4, -6e4]], dtype=torch.half, requires_grad=True)
    total = sum(loss(student, -student.detach()) for loss in (SigmoidKLDivergence(), RelativeMSE(), RelativeMSE(-1)))
    total = total + RelativeMSE()(student * 0, torch.zeros(2, 2))
    assert torch.autograd.grad(total, student)[0].isfinite().all()


def test_relative_mse_ignores_the_scale_of_the_tensor_or_of_each_token():
    student, teacher = torch.randn(2, 2, 5, 8)
    torch.testing.assert_close(RelativeMSE()(1e4 * student, 1e4 * teacher), RelativeMSE()(student, teacher))
    unit = [F.normalize(tokens, dim=-1) for tokens in (student, teacher)]
    scales = torch.rand(2, 5, 1) + 1
    expected = 1 - F.cosine_similarity(student, teacher, -1).mean()
    torch.testing.assert_close(RelativeMSE(-1)(*(scales * tokens for tokens in unit)), expected)


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 512, 512), 1), ((2, 3, 4, 4, 4), 1), ((2, 50, 3), -1)])
def test_position_mean_does_not_grow_with_the_positions(shape, axis):
    student, teacher = torch.tensor([[0.0, 1, 2], [2, 0, -1]])
    view = [3 if index == axis % len(shape) else 1 for index in range(len(shape))]
    loss = KLDivergence(1, "positionmean", axis)(student.view(view).expand(shape), teacher.view(view).expand(shape))
    torch.testing.assert_close(loss, F.kl_div(student.log_softmax(0), teacher.softmax(0), reduction="sum"))


def test_channel_wise_loss_on_single_positions_is_refused():
    module = Plain()
    module.net = nn.Sequential(nn.Conv2d(3, 4, 6), nn.Flatten())
    with pytest.raises(PrunekitError, match=r"constant on \(4, 4, 1, 1\)"):
        fit(module, DistillationCallback([Term("net.0", "net.0", CWDLoss())]))


@dataclass
class Result:
    loss: Tensor
    logits: Tensor


def term_on_output(pack, tap=""):
    class Returning(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return pack(logits.square().mean(), logits)

    student, teacher, x = Returning(5, 3), Returning(5, 3), torch.randn(4, 5)
    with Distiller(student, [Term(tap, tap, FeatureMSE(), name="kd")], teacher=teacher) as distiller:
        with distiller.watch():
            student(x)
        return distiller.losses()["kd"], F.mse_loss(*(nn.Linear.forward(net, x) for net in (student, teacher)))


@pytest.mark.parametrize(
    "pack",
    [Result, lambda *pair: pair, lambda loss, logits: {"logits": logits, "losses": {"each": loss.expand(3)}}],
    ids=["object", "tuple", "nested"],
)
def test_task_loss_among_a_models_outputs_is_not_compared(pack):
    torch.testing.assert_close(*term_on_output(pack))


def test_output_with_a_loss_and_several_predictions_or_none_asks_for_a_key():
    def pack(loss, logits):
        return {"loss": loss, "logits": logits, "boxes": 2 * logits}

    with pytest.raises(PrunekitError, match=r"key=.*'logits', 'boxes'"):
        term_on_output(pack)
    torch.testing.assert_close(*term_on_output(pack, Tap("", key="logits")))
    with pytest.raises(PrunekitError, match="layer that predicts"):
        term_on_output(lambda loss, _: {"loss_box": loss})


def aliased(module):
    module.trunk = module.net
    return "trunk.body"


def aliased_layer(module):
    module.last_conv = module.net.body
    return "last_conv"


def compiled(module):
    module.net = torch.compile(module.net, backend="eager")
    return "net.body"


def compiled_layer(module):
    module.net.body = torch.compile(module.net.body, backend="eager")
    return "net.body._orig_mod"


@pytest.mark.parametrize(
    "rename", [aliased, aliased_layer, compiled, pytest.param(compiled_layer, marks=pytest.mark.slow)]
)
def test_term_follows_the_cut_under_any_name_of_its_module(rename):
    def last_value(module, path):
        callback = DistillationCallback([Term(path, path, FeatureMSE(), name="maps")])
        return fit(module, lasso(), callback, max_steps=2).callback_metrics["maps"]

    module = Plain()
    torch.testing.assert_close(last_value(module, rename(module)), last_value(Plain(), "net.body"))
    assert module.net.fc.in_features < 8


@pytest.mark.parametrize(("before", "after"), [("32", "64"), ("64", "32"), ("32", "bf16")])
def test_connector_resumes_under_another_precision(before, after):
    def run(precision, **options):
        callback = DistillationCallback(two_terms(), teacher=big_teacher())
        trainer = fit(Plain(0, adamw), callback, precision=f"{precision}-true", **options)
        return trainer, callback.terms[1].student_connectors[0].weight.float()

    run(before, max_epochs=1)[0].save_checkpoint("last.ckpt")
    resumed, unbroken = run(after, ckpt_path="last.ckpt")[1], run(before)[1]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=2e-2 if after == "bf16" else 1e-4)


@pytest.mark.parametrize("second", ["pruned", "unpruned", "same-trainer"])
def test_callback_serves_a_second_dense_model_as_a_new_one_would(second):
    def second_fit(callback, trainer):
        module = Plain(4)
        if second == "same-trainer":
            trainer.callbacks, trainer.fit_loop.max_epochs = [callback], 3
        else:
            trainer = make_trainer(callback, *[lasso()] * (second == "pruned"))
        trainer.fit(module, loader())
        return module

    used = distillation()
    first = fit(Plain(), used, lasso())
    assert used.terms[2].student_connectors[1].in_channels < 8
    assert_same(second_fit(used, first), second_fit(distillation(), fit(Plain())), 0)


@pytest.mark.parametrize(("batches", "step"), [(30, 9), (4, 4)], ids=["long-epoch", "short-epoch"])
@pytest.mark.parametrize(("path", "message"), [("spare", "never recorded"), ("net.stem", "no gradient")])
def test_idle_term_is_named_once_within_ten_steps(path, message, batches, step):
    def note(trainer, *_):
        if not any(message in str(warning.message) for warning in caught):
            quiet_until.append(trainer.global_step)

    module, quiet_until = Plain(), []
    module.spare = Net()
    module.net.stem.requires_grad_(False)
    callbacks = DistillationCallback([Term(path, path, FeatureMSE())]), LambdaCallback(on_train_batch_end=note)
    with pytest.warns(PrunekitWarning, match=message) as caught:
        fit(module, *callbacks, data=loader(4 * batches), max_steps=12, max_epochs=3)
    assert quiet_until[-1] == step
    assert sum(warning.category is PrunekitWarning for warning in caught) == 1
