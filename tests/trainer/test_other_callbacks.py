import pytest
from torch.optim import SGD
from torch.optim.lr_scheduler import ReduceLROnPlateau

import prunekit
from prunekit.errors import UnsupportedError
from tests.modules import Classifier, fit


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
