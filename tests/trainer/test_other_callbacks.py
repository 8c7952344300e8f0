import pytest
import torch
from pytorch_lightning.callbacks import ModelPruning
from torch.optim import SGD
from torch.optim.lr_scheduler import ReduceLROnPlateau

import prunekit
from prunekit.errors import UnsupportedError
from tests.modules import Classifier, fit, loader


class Plateaus(Classifier):
    """Its score improves with every epoch, but for one step down at the cut."""

    def on_train_epoch_end(self):
        self.log("score", 10.0 * bool(prunekit.Plan.of(self).kept) - self.current_epoch)

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.01)
        scheduler = {"scheduler": ReduceLROnPlateau(optimizer, patience=0, threshold_mode="abs"), "monitor": "score"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def test_the_dense_models_score_is_no_plateau_for_the_pruned_one():
    run = fit(Plateaus(), pruner := prunekit.GroupFisherPruningCallback(interval=6, end_step=6), max_epochs=3)
    assert pruner.done
    assert run.optimizers[0].param_groups[0]["lr"] == 0.01


def test_two_pruning_callbacks_are_refused():
    with pytest.raises(UnsupportedError, match="one pruning callback"):
        fit(Classifier(), prunekit.GroupFisherPruningCallback(), prunekit.LassoPruningCallback(keep=0.5), max_epochs=1)


@pytest.mark.parametrize(
    "make", [lambda: prunekit.AutoPruningCallback(samples=16), lambda: prunekit.GroupFisherPruningCallback(end_step=6)]
)
def test_model_pruning_masks_the_weights_that_are_left(make):
    weights = [(module := Classifier()).net.stem[0], module.net.a[0], module.net.top[0]]
    sparsity = ModelPruning("l1_unstructured", [(layer, "weight") for layer in weights], amount=0.2)
    fit(module, pruner := make(), sparsity, val=loader(samples=8), max_epochs=3)
    assert pruner.done
    assert 0.19 < torch.cat([layer.weight.flatten() == 0 for layer in weights]).float().mean() < 0.5


def test_lists_of_parameters_and_optimizers_that_the_user_keeps_hold_the_new_ones():
    module = Classifier()
    module.decayed, module.named = list(module.parameters()), {"all": tuple(module.named_parameters())}
    module.inner = SGD(module.net.top.parameters())
    fit(module, prunekit.LassoPruningCallback(keep=0.5), max_steps=1)
    assert module.net.fc.in_features < 32
    for held in (module.decayed, [parameter for _, parameter in module.named["all"]]):
        assert list(map(id, held)) == list(map(id, module.parameters()))
    assert list(map(id, module.inner.param_groups[0]["params"])) == list(map(id, module.net.top.parameters()))
