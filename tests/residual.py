"""Small networks with residual branches and tokens, on 16 px images, some of whose blocks hardly matter."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def images(samples=96, seed=1):
    """Smooth, so that a lower resolution loses little, and so that neighbouring patches are alike."""
    coarse = torch.randn(samples, 3, 2, 2, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, size=16, mode="bilinear")


def batches(samples=96, seed=1):
    x = images(samples, seed)
    return DataLoader(TensorDataset(x, x.mean((2, 3)).argmax(1)), batch_size=16)


class ConvBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.second = nn.Conv2d(width, width, 1)

    def forward(self, x):
        return x + self.second(self.norm(self.first(x)).relu())


def conv_net(idle=(1, 2), seed=0):
    """The blocks at the positions `idle` add next to nothing."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        blocks = nn.Sequential(*(ConvBlock(16) for _ in range(4)))
        net = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)
        )
    with torch.no_grad():
        for position, block in enumerate(blocks):
            for parameter in block.second.parameters():
                parameter *= 1e-5 if position in idle else 3
    return net.eval()


class Block(nn.Module):
    def __init__(self, width, is_pre_norm):
        super().__init__()
        self.is_pre_norm, self.norm1, self.norm2 = is_pre_norm, nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def attend(self, x):
        return self.attention(x, x, x, need_weights=False)[0]

    def forward(self, x):
        if self.is_pre_norm:
            x = x + self.attend(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        x = self.norm1(x + self.attend(x))
        return self.norm2(x + self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, is_pre_norm=True, registers=1, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.patches = nn.Conv2d(3, 16, 2, stride=2)
            self.special = nn.Parameter(0.1 * torch.randn(1, 1 + registers, 16))
            self.positions = nn.Parameter(0.01 * torch.randn(1, 64, 16))
            self.blocks = nn.Sequential(*(Block(16, is_pre_norm) for _ in range(3)))
            self.head = nn.Linear(16, 3)
        self.eval()

    def tokens(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return torch.cat([self.special.expand(x.shape[0], -1, -1), patches], 1)

    def forward(self, x):
        return self.head(self.blocks(self.tokens(x))[:, 0])


# For each kind of cut, a network that it suits, and a budget.
CASES = {"depth": (conv_net, 0.6), "tokens": (Transformer, 0.5), "resolution": (conv_net, 0.6)}


class Task(pl.LightningModule):
    def __init__(self, net, lr=1e-3):
        super().__init__()
        self.net, self.lr = net, lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)
