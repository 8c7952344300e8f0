import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from prunekit import DistillationCallback, PrunekitError, Term
from prunekit.connectors import ConvConnector, NormConnector
from prunekit.losses import FeatureMSE, KLDivergence
from tests.distill.support import Plain, assert_same, big_teacher, fit, seeded, two_terms


def adamw(module, parameters):
    optimizer = torch.optim.AdamW(parameters, 1e-2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=12)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def self_distillation(seed, **options):
    connectors = [seeded(seed, ConvConnector, 8, 8), NormConnector(8)]
    terms = [
        Term("net.fc", "net.fc", KLDivergence()),
        Term("net.body", "net.body", FeatureMSE(), 1, "maps", connectors),
    ]
    return DistillationCallback(terms, **options)


def separate(seed, **options):
    return DistillationCallback(two_terms(seed), teacher=big_teacher(), **options)


@pytest.mark.parametrize("make", [self_distillation, separate])
@pytest.mark.parametrize(
    "options",
    [{}, {"stop_step": 2}, {"stop_epoch": 1}, {"stop_step": 6}, {"detach_step": 3}],
    ids=lambda value: None if callable(value) else str(value),
)
@pytest.mark.parametrize("saved", ["during", "after"])
def test_resume_into_another_initialisation_matches_the_unbroken_run(make, options, saved):
    whole, unbroken = Plain(0, adamw), make(0, **options)
    fit(whole, unbroken, ModelCheckpoint(".", "{epoch}", save_top_k=-1), max_epochs=3)
    if saved == "after":
        fit(Plain(0, adamw), make(0, **options), max_epochs=1).save_checkpoint("epoch=0.ckpt")
    torch.load("epoch=0.ckpt", weights_only=True)
    module, callback = Plain(1, adamw), make(1, **options)
    fit(module, callback, ckpt_path="epoch=0.ckpt", max_epochs=3)
    assert_same(module, whole)
    assert_same(callback.state_dict()["modules"], unbroken.state_dict()["modules"])


@pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint")
def test_checkpoint_from_the_middle_of_a_batch_resumes_without_the_callback():
    saver = pl.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint("last.ckpt"))
    fit(Plain(0, adamw), saver, self_distillation(0), max_epochs=1)
    plain, stopped = Plain(1, adamw), Plain(2, adamw)
    fit(plain, ckpt_path="last.ckpt")
    fit(stopped, self_distillation(2, stop_step=4), ckpt_path="last.ckpt")
    assert_same(plain, stopped)


def test_checkpoint_without_distillation_gives_the_teacher_its_weights():
    first, callback = Plain(0, adamw), self_distillation(1)
    fit(first, max_epochs=1).save_checkpoint("plain.ckpt")
    trainer = fit(Plain(1, adamw), callback, ckpt_path="plain.ckpt")
    assert trainer.global_step == 8
    assert_same(callback.state_dict()["teacher"], first, 0)


def test_the_same_trainer_keeps_its_teacher_and_a_new_one_takes_another():
    module, callback = Plain(), self_distillation(0)
    trainer = fit(module, callback, max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, trainer.train_dataloader)
    assert_same(callback.state_dict()["teacher"], Plain(), 0)
    fit(Plain(4), callback, max_epochs=1)
    assert_same(callback.state_dict()["teacher"], Plain(4), 0)


@pytest.mark.parametrize(
    ("saved", "resumed", "message"),
    [
        (lambda: self_distillation(0, stop_step=1), lambda: self_distillation(0), "had stopped"),
        (lambda: self_distillation(0), lambda: separate(0), "same terms"),
        (lambda: self_distillation(0), lambda: self_distillation(0, teacher=Plain()), "same teacher options"),
        (lambda: self_distillation(0, teacher=Plain()), lambda: self_distillation(0), "same teacher options"),
    ],
)
def test_resume_that_would_use_the_wrong_teacher_is_refused(saved, resumed, message):
    fit(Plain(), saved(), max_epochs=1).save_checkpoint("last.ckpt")
    with pytest.raises(PrunekitError, match=message):
        fit(Plain(), resumed(), ckpt_path="last.ckpt")


def test_newer_format_is_refused_with_the_module_untouched():
    callback, module = self_distillation(0), Plain(1)
    fit(Plain(), callback, max_epochs=1).save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    checkpoint["callbacks"][callback.state_key]["version"] += 1
    torch.save(checkpoint, "last.ckpt")
    with pytest.raises(PrunekitError, match="Upgrade"):
        fit(module, self_distillation(0), ckpt_path="last.ckpt")
    assert_same(module, Plain(1), 0)
