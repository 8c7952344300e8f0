"""Tiny models, and a fit with the distillation loss written by hand to compare with."""

import copy

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from prunekit import Term
from prunekit.connectors import ConvConnector
from prunekit.losses import FeatureMSE, KLDivergence
from prunekit.utils.hooks import WrappedMethod


class Net(nn.Module):
    def __init__(self, width=8, norm=True):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width) if norm else nn.Identity()
        self.body = nn.Conv2d(width, width, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)
        self.fc = nn.Linear(width, 4)

    def features(self, x):
        return self.body(self.relu(self.norm(self.stem(x))))

    def classify(self, features):
        return self.fc(self.relu(features).mean((2, 3)))

    def forward(self, x):
        return self.classify(self.features(x))


def sgd(module, parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=1e-3)


class Plain(pl.LightningModule):
    def __init__(self, seed=0, optimizer=sgd, **net):
        super().__init__()
        torch.manual_seed(seed)
        self.net, self.make_optimizer = Net(**net), optimizer

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self, list(self.net.named_parameters()))


def seeded(seed, build, *args, **kwargs):
    torch.manual_seed(seed)
    return build(*args, **kwargs)


def big_teacher(**net):
    return seeded(7, Net, 12, **net)


def two_terms(seed=3):
    return [
        Term("net.fc", "fc", KLDivergence(tau=2), weight=0.7, name="logits"),
        Term("net.body", "body", FeatureMSE(), 2.0, "maps", [seeded(seed, ConvConnector, 8, 12)]),
    ]


class ByHand(Plain):
    """What `Plain` with `two_terms()` and `big_teacher()` must equal."""

    def __init__(self, until=float("inf"), optimizer=sgd, **net):
        super().__init__(optimizer=optimizer, **net)
        self.until = until
        self.connector = seeded(3, nn.Conv2d, 8, 12, 1)
        self.teacher = big_teacher(**net).eval().requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        features = self.net.features(x)
        logits = self.net.classify(features.clone())
        loss = F.cross_entropy(logits, y)
        if self.global_step >= self.until:
            return loss
        target_features = self.teacher.features(x)
        target = self.teacher.classify(target_features.clone())
        kl = F.kl_div((wide(logits) / 2).log_softmax(1), (wide(target) / 2).softmax(1), reduction="batchmean")
        return loss + 0.7 * 4 * kl + 2 * F.mse_loss(wide(self.connector(features)), wide(target_features))

    def configure_optimizers(self):
        return self.make_optimizer(self, [*self.net.named_parameters(), *self.connector.named_parameters("connector")])


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def loader(samples=16, batch_size=4):
    generator = torch.Generator().manual_seed(1)
    images, labels = (
        torch.randn(samples, 3, 6, 6, generator=generator),
        torch.randint(4, (samples,), generator=generator),
    )
    return DataLoader(TensorDataset(images, labels), batch_size)


def boxes(batch):
    return {"boxes": [torch.tensor([[1.0, 1, 3, 4]])] * len(batch[0]), "image_size": (6, 6)}


def make_trainer(*callbacks, package=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    return package.Trainer(
        callbacks=list(callbacks), enable_checkpointing=saves, **{**quiet, "max_epochs": 2, **options}
    )


def fit(module, *callbacks, data=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    return trainer


def weights(module):
    return copy.deepcopy(module.state_dict())


def assert_same(first, second, tolerance=1e-6):
    first, second = (value.state_dict() if isinstance(value, nn.Module) else value for value in (first, second))
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def assert_clean(*networks):
    for module in (module for network in networks for module in network.modules()):
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
        assert not any(isinstance(value, WrappedMethod) for value in vars(module).values())
