import copy
import gc
import pickle
import weakref

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BackboneFinetuning, StochasticWeightAveraging, WeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from prunekit import Delivery, DistillationCallback, PrunekitError, PrunekitWarning, Tap, Term
from prunekit.connectors import ConvConnector
from prunekit.losses import FeatureMSE, KLDivergence
from tests.distill.support import (
    ByHand,
    Net,
    Plain,
    assert_clean,
    assert_same,
    big_teacher,
    fit,
    loader,
    make_trainer,
    seeded,
    sgd,
    two_terms,
    weights,
)


def distillation(**options):
    return DistillationCallback(two_terms(), **{"teacher": big_teacher(), **options})


def assert_as_by_hand(module, callback, oracle, tolerance=1e-6):
    assert_same(module.net, oracle.net, tolerance)
    assert_same(callback.terms[1].student_connectors[0], oracle.connector, tolerance)


def scaled_fp16():
    return {"plugins": pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict, 1e-6),
        (lambda: {"accumulate_grad_batches": 4}, 1e-6),
        (lambda: {"gradient_clip_val": 0.05}, 1e-6),
        (lambda: {"precision": "64-true"}, 1e-12),
        (lambda: {"precision": "bf16-mixed"}, 1e-3),
        (lambda: {"precision": "bf16-true"}, 1e-2),
        (scaled_fp16, 1e-4),
    ],
    ids=["plain", "accumulation", "clipping", "double", "bf16", "bf16-true", "fp16"],
)
def test_fit_equals_the_loss_written_by_hand(options, tolerance):
    module, oracle, callback = Plain(), ByHand(), distillation()
    fit(module, callback, **options())
    fit(oracle, **options())
    assert_as_by_hand(module, callback, oracle, tolerance)
    assert (module.net.body.weight - Plain().net.body.weight).abs().max() > 1e-3
    assert_clean(module, callback.teacher)


@pytest.mark.parametrize(
    ("option", "value", "accumulate", "until", "calls"),
    [
        ("stop_step", 3, 1, 3, 3),
        ("stop_step", 0, 1, 0, 0),
        ("stop_step", 1, 4, 1, 4),
        ("stop_epoch", 1, 1, 4, 4),
        ("detach_step", 3, 1, 3, 8),
        ("detach_epoch", 1, 4, 1, 8),
    ],
)
def test_stop_and_detach_equal_the_loss_written_by_hand(option, value, accumulate, until, calls):
    module, oracle, callback, seen = Plain(), ByHand(until), distillation(**{option: value}), []
    callback.teacher.register_forward_hook(lambda *_: seen.append(1))
    fit(module, callback, accumulate_grad_batches=accumulate)
    fit(oracle, accumulate_grad_batches=accumulate)
    assert_as_by_hand(module, callback, oracle)
    assert len(seen) == calls


def test_after_the_stop_the_teacher_is_freed_and_nothing_is_attached():
    class Check(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 3:
                gc.collect()
                checked.append(teacher() is None and "training_step" not in vars(module))
                assert_clean(module.net)

    callback, checked = distillation(stop_step=2), []
    teacher = weakref.ref(callback.teacher)
    fit(Plain(), callback, Check(), max_epochs=1)
    assert checked == [True]
    with pytest.raises(PrunekitError, match="freed its teacher"):
        fit(Plain(), pickle.loads(pickle.dumps(callback)))


@pytest.mark.parametrize("detach_step", [None, 0])
def test_terms_are_logged_weighted_under_their_names(detach_step):
    logged = fit(Plain(), distillation(detach_step=detach_step), max_steps=1).callback_metrics
    x, y = next(iter(loader()))
    oracle = ByHand()
    maps = 2 * F.mse_loss(oracle.connector(oracle.net.features(x)), oracle.teacher.features(x))
    assert logged["maps"].item() == pytest.approx(maps.item())
    total = logged["maps"] + logged["logits"] + F.cross_entropy(oracle.net(x), y)
    assert total.item() == pytest.approx(oracle.training_step((x, y), 0).item())


def scheduled(make):
    def configure(module, parameters):
        optimizer = torch.optim.AdamW(parameters, 1e-2, eps=1e-3)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), "interval": "step"}}

    return configure


def two_groups(module, parameters):
    return torch.optim.SGD([{"params": parameters[:2], "lr": 0.0}, {"params": parameters[2:]}], 0.05, momentum=0.9)


@pytest.mark.parametrize(
    "optimizer",
    [
        scheduled(lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=8)),
        scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.8**step)),
        scheduled(lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3])),
        lambda _, parameters: torch.optim.AdamW(parameters, 1e-2, eps=1e-3, fused=True),
        lambda _, parameters: torch.optim.Adafactor(parameters),
        two_groups,
    ],
    ids=["one-cycle", "lambda", "sequential", "fused", "adafactor", "groups"],
)
def test_connectors_train_with_the_users_optimizer(optimizer):
    options = {"optimizer": optimizer, "norm": False}
    module, oracle, callback = Plain(**options), ByHand(**options), distillation(teacher=big_teacher(norm=False))
    trainer = fit(module, callback)
    fit(oracle)
    assert_as_by_hand(module, callback, oracle)
    assert {p for group in trainer.optimizers[0].param_groups for p in group["params"]} == set(module.parameters())


def test_teacher_is_unchanged_and_in_no_state_dict():
    teacher = big_teacher()
    teacher.relu = nn.Sequential(nn.ReLU(), nn.Dropout())
    before, module = weights(teacher), Plain()
    meddler = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: teacher.train())
    fit(module, distillation(teacher=teacher), meddler).save_checkpoint("last.ckpt")
    assert_same(teacher, before, 0)
    assert not any(m.training for m in teacher.modules())
    assert all(p.grad is None for p in teacher.parameters())
    saved = torch.load("last.ckpt", weights_only=True)
    assert saved["state_dict"].keys() == Plain().state_dict().keys()
    assert len(saved["optimizer_states"][0]["state"]) == len(list(module.parameters()))


def test_default_teacher_is_the_module_as_training_starts():
    class LoadsLate(Plain):
        def on_fit_start(self):
            self.load_state_dict(Plain(seed=5).state_dict())

    module, expected = LoadsLate(), Plain(seed=5)
    fit(module, DistillationCallback([Term("net.fc", "net.fc", KLDivergence())]))
    fit(expected, DistillationCallback([Term("net.fc", "fc", KLDivergence())], teacher=Plain(seed=5).net))
    assert_same(module, expected)


@pytest.mark.parametrize("prefix", ["", "model.", "module."])
def test_teacher_file_loads_under_a_prefix(prefix):
    torch.save({prefix + key: value for key, value in big_teacher().state_dict().items()}, "teacher.pt")
    callback = distillation(teacher=Net(12), teacher_checkpoint="teacher.pt")
    fit(Plain(), callback, max_steps=1)
    assert_same(callback.teacher, big_teacher(), 0)


@pytest.mark.parametrize(
    ("prefixes", "drop", "message"), [(["a.", "b."], "", "more than one prefix"), ([""], "fc.bias", "fc.bias")]
)
def test_ambiguous_or_partial_teacher_file_is_refused(prefixes, drop, message):
    torch.save({p + k: v for p in prefixes for k, v in big_teacher().state_dict().items() if k != drop}, "teacher.pt")
    with pytest.raises(PrunekitError, match=message):
        fit(Plain(), distillation(teacher_checkpoint="teacher.pt"))


def test_term_that_never_records_warns_and_one_that_sometimes_does_is_zero_meanwhile():
    class Branching(Plain):
        def __init__(self):
            super().__init__()
            self.odd, self.never = nn.Conv2d(3, 2, 1), nn.Conv2d(3, 2, 1)

        def training_step(self, batch, batch_idx):
            if batch_idx % 2:
                self.odd(batch[0])
            return super().training_step(batch, batch_idx)

    def note(trainer, *_):
        values.append(trainer.callback_metrics["distill_odd"].item())

    values, terms = [], [Term(path, path, lambda s, t: (s - t).sum() + 1) for path in ("odd", "never")]
    with pytest.warns(PrunekitWarning) as caught:
        fit(
            Branching(), DistillationCallback(terms), pl.callbacks.LambdaCallback(on_train_batch_end=note), max_epochs=1
        )
    assert values == [0, 1, 0, 1]
    assert ["distill_never" in str(w.message) for w in caught if w.category is PrunekitWarning] == [True]


def test_steps_that_return_a_dict_or_skip_the_batch():
    def varied(base):
        class Varied(base):
            def training_step(self, batch, batch_idx):
                loss = super().training_step(batch, batch_idx)
                return None if batch_idx == 1 else {"loss": loss, "extra": 1}

        return Varied()

    module, oracle, callback = varied(Plain), varied(ByHand), distillation()
    fit(module, callback)
    fit(oracle)
    assert_as_by_hand(module, callback, oracle)


class Manual(Plain):
    def __init__(self, backward=lambda self, loss: self.manual_backward(loss), **options):
        super().__init__(**options)
        self.automatic_optimization, self.run_backward = False, backward

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.run_backward(self, super().training_step(batch, batch_idx))
        self.optimizers().step()


def test_manual_optimization_with_one_backward():
    module, oracle, callback = Manual(), ByHand(5), distillation(stop_step=5)
    fit(module, callback)
    fit(oracle)
    assert_as_by_hand(module, callback, oracle)
    assert_clean(module)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Manual(lambda self, loss: loss.backward()), "without self.manual_backward"),
        (lambda: Manual(lambda s, loss: [s.manual_backward(loss, retain_graph=True) for _ in "ab"]), "more than once"),
        (lambda: Manual(optimizer=lambda m, p: [sgd(m, p[:2]), sgd(m, p[2:])]), "exactly one optimizer"),
        (lambda: Plain(optimizer=lambda m, _: torch.optim.LBFGS(m.parameters())), "LBFGS cannot"),
    ],
)
def test_optimization_that_cannot_be_right_is_refused_and_leaves_nothing(build, message):
    module, callback = build(), distillation()
    with pytest.raises(PrunekitError, match=message):
        fit(module, callback)
    assert_clean(module, callback.teacher)


def test_sharded_strategy_is_refused():
    trainer = make_trainer()
    trainer._accelerator_connector.strategy = pl.strategies.FSDPStrategy()
    with pytest.raises(PrunekitError, match="FSDPStrategy"):
        distillation().setup(trainer, Plain(), "fit")


def checkpointed(reentrant, whole):
    class Checkpointed(Net):
        def forward(self, x):
            if whole:
                return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=reentrant)
            return self.classify(checkpoint(self.body, self.stem(x).relu(), use_reentrant=reentrant).clone())

    module = Plain(norm=False)
    module.net = seeded(0, Checkpointed, norm=False)
    return module


@pytest.mark.parametrize(("reentrant", "whole"), [(False, True), (False, False), (True, False)])
def test_activation_checkpointing_changes_nothing(reentrant, whole):
    module, oracle = checkpointed(reentrant, whole), ByHand(norm=False)
    callback = distillation(teacher=big_teacher(norm=False))
    fit(module, callback)
    fit(oracle)
    assert_as_by_hand(module, callback, oracle)


def test_what_checkpointing_would_silently_break_is_refused():
    with pytest.raises(PrunekitError, match="use_reentrant=False"):
        fit(checkpointed(reentrant=True, whole=True), distillation())
    callback = DistillationCallback(
        [Term("net.fc", "fc", KLDivergence())], teacher=Net(), deliveries=[Delivery("stem", "net.stem")]
    )
    with pytest.raises(PrunekitError, match="computes again"):
        fit(checkpointed(reentrant=False, whole=True), callback)


@pytest.mark.parametrize("part", ["module", "net"])
def test_compiled_student_changes_nothing(part):
    module, oracle, callback, graphs = Plain(), ByHand(5), distillation(stop_step=5), []
    net = module.net

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    if part == "net":
        module.net = torch.compile(net, backend=backend)
    fit(torch.compile(module, backend=backend) if part == "module" else module, callback)
    fit(oracle)
    assert_same(net, oracle.net)
    assert graphs


@pytest.mark.parametrize(
    "other",
    [WeightAveraging, lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1, device=None)],
)
def test_weight_averaging_keeps_working(other):
    module, oracle = Plain(norm=False), ByHand(norm=False)
    fit(module, distillation(teacher=big_teacher(norm=False)), other(), max_epochs=3)
    fit(oracle, other(), max_epochs=3)
    assert_same(module.net, oracle.net)


def test_backbone_finetuning_keeps_working():
    def trainable(module, parameters):
        return sgd(module, [p for _, p in parameters if p.requires_grad])

    module, oracle, callback = Plain(optimizer=trainable), ByHand(optimizer=trainable), distillation()
    module.backbone, oracle.backbone = module.net.stem, oracle.net.stem
    fit(module, callback, BackboneFinetuning(1))
    fit(oracle, BackboneFinetuning(1))
    assert_as_by_hand(module, callback, oracle)


def test_the_other_lightning_package():
    class Other(lightning.pytorch.LightningModule):
        training_step, configure_optimizers, make_optimizer = Plain.training_step, Plain.configure_optimizers, sgd

    module, oracle, callback = Other(), ByHand(), distillation()
    module.net, module.make_optimizer = Plain().net, sgd
    fit(module, callback, package=lightning.pytorch)
    fit(oracle)
    assert_as_by_hand(module, callback, oracle)


def test_two_callbacks_add_up_and_a_copy_made_during_fit_is_plain():
    copies = []
    copier = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda _, module: copies.append(copy.deepcopy(module)))
    module, oracle = Plain(), ByHand()
    fit(module, *(DistillationCallback([term], teacher=big_teacher()) for term in two_terms()), copier)
    fit(oracle)
    assert_same(module.net, oracle.net)
    batch = next(iter(loader()))
    torch.testing.assert_close(copies[-1].training_step(batch, 0), module.training_step(batch, 0))


def test_teacher_connectors_learn():
    connector = ConvConnector(12, 8)
    before = weights(connector)
    term = Term("net.body", "body", FeatureMSE(), teacher_connectors=[connector])
    fit(Plain(), DistillationCallback([term], teacher=big_teacher()))
    assert (connector.weight - before["weight"]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (Term("net.bdy", "body", FeatureMSE()), "student has no module 'net.bdy'.*'net.body'"),
        (Term("net.body", "net.body", FeatureMSE()), "teacher has no module 'net.body'.*'body'"),
        (
            Term("net.body", "body", FeatureMSE(), name="maps"),
            r"'maps'.*\(4, 8, 6, 6\).*\(4, 12, 6, 6\).*ConvConnector\(8, 12\)",
        ),
        (Term("net.body", "body", lambda s, t: (s - t).sum()), r"ConvConnector\(8, 12\)"),
        (
            Term("net.body", "body", FeatureMSE(), student_connectors=[ConvConnector(4, 12)]),
            "ConvConnector cannot take",
        ),
        (Term(Tap("net.fc", key="logits"), "fc", KLDivergence()), "nothing at.*'logits'"),
        (Term("net.relu", "fc", FeatureMSE()), "gave 2 tensors"),
        (Term("net.fc", "fc", KLDivergence(reduction="none")), "one number"),
    ],
)
def test_a_wrong_term_is_an_error_before_any_weight_moves(term, message):
    module = Plain(norm=False)
    with pytest.raises(PrunekitError, match=message):
        fit(module, DistillationCallback([term], teacher=big_teacher()))
    assert_same(module, Plain(norm=False), 0)
    assert_clean(module)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DistillationCallback([]), "one Term or more"),
        (lambda: DistillationCallback(two_terms() + two_terms()), "Two terms are named"),
        (lambda: distillation(stop_epoch=-1), "stop_epoch"),
        (lambda: distillation(detach_step=0.5), "detach_step"),
        (lambda: distillation(teacher="teacher.ckpt"), "teacher_checkpoint"),
        (lambda: Term("fc", "fc", KLDivergence), "loss object"),
        (lambda: Term(nn.ReLU(), "fc", KLDivergence()), "module's path"),
        (lambda: Term("fc", "fc", KLDivergence(), weight=float("nan")), "weight"),
        (lambda: Term("fc", "fc", KLDivergence(), student_connectors=nn.ReLU()), "as a list"),
        (lambda: Delivery("a", "b", source="both"), "source"),
        (lambda: fit(module := Plain(), distillation(teacher=module.net)), "shares parameters"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(PrunekitError, match=message):
        mistake()


@pytest.mark.gpu
def test_fp16_on_cuda_equals_the_loss_written_by_hand():
    module, oracle, callback = Plain(), ByHand(), distillation()
    fit(module, callback, accelerator="cuda", devices=1, precision="16-mixed")
    fit(oracle, accelerator="cuda", devices=1, precision="16-mixed")
    assert_same(module.net, oracle.net, 1e-3)
