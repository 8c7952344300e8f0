"""Random networks, from ops that have rules and from ops that move or mix channels behind the tracer's back."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.graph import attention_models as models


def shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)


def overwrite_first(x):
    x = x.clone()
    x[:, 0] = 1
    return x


# Each takes a tensor and its dense width.
UNARY = {
    "relu": lambda x, c: F.relu(x),
    "sigmoid": lambda x, c: x.sigmoid(),
    "pool": lambda x, c: F.avg_pool2d(x, 3, 1, 1),
    "resize": lambda x, c: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
    "transpose": lambda x, c: x.transpose(2, 3),
    "tokens": lambda x, c: x.flatten(2).mT.contiguous().mT.unflatten(2, (4, 4)),
    "double": lambda x, c: torch.cat([x, -x], 1),
    "repeat": lambda x, c: x.repeat(1, 2, 1, 1),
    "interleave": lambda x, c: x.repeat_interleave(2, dim=1),
    "chunk": lambda x, c: x.chunk(2, 1)[1],
    "glu": lambda x, c: F.glu(x, 1),
    "shuffle": lambda x, c: shuffle(x),
    "pairs": lambda x, c: x.reshape(len(x), -1, 2, 4, 4).amax(2),
    "halves": lambda x, c: x.reshape(len(x), 2, -1, 4, 4).softmax(1).flatten(1, 2),
    "pixels": lambda x, c: F.avg_pool2d(F.pixel_shuffle(x, 2), 2),
    "head": lambda x, c: x[:, : c // 2],
    "tail": lambda x, c: x[:, 3:],
    "last": lambda x, c: x[:, -3:],
    "middle": lambda x, c: x[:, 1:-1],
    "strided": lambda x, c: x[:, ::2],
    "half by shape": lambda x, c: x[:, x.shape[1] // 2 :],
    "third by shape": lambda x, c: x[:, : x.shape[1] // 3],
    "split by constant": lambda x, c: x.split(c // 2, 1)[0],
    "split by shape": lambda x, c: x.split(x.shape[1] // 2, 1)[1],
    "fixed view": lambda x, c: x.reshape(-1, c, 16).reshape(-1, c, 4, 4),
    "scaled by width": lambda x, c: x * 8 / x.shape[1],
    "by parity": lambda x, c: x if x.shape[1] % 2 == c % 2 else -x,
    "ramp": lambda x, c: x * torch.linspace(0, 1, x.shape[1]).view(-1, 1, 1),
    "flip": lambda x, c: x.flip(1),
    "roll": lambda x, c: x.roll(1, 1),
    "cumsum": lambda x, c: x.cumsum(1) / 4,
    "sort": lambda x, c: x.sort(1).values,
    "softmax": lambda x, c: x.softmax(1),
    "centre": lambda x, c: x - x.mean(1, keepdim=True),
    "response norm": lambda x, c: F.local_response_norm(x, 3, alpha=1),
    "pad": lambda x, c: F.pad(x, (0, 0, 0, 0, 1, 1)),
    "gather": lambda x, c: x[:, [2, 0, 1]],
    "overwrite": lambda x, c: overwrite_first(x),
    "scramble": lambda x, c: x.permute(0, 2, 3, 1).reshape(x.shape),
    "numpy": lambda x, c: torch.from_numpy(x.detach().numpy()[:, ::-1].copy()),
}
BINARY = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y.tanh(),
    "gate": lambda x, y: x * y.mean((2, 3), keepdim=True).sigmoid(),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "stack": lambda x, y: torch.stack([x, y], 2).flatten(1, 2),
    "view as": lambda x, y: x.reshape(len(x), y.shape[1], -1).view(len(x), -1, 4, 4),
    "crop to": lambda x, y: x[:, : y.shape[1]],
}


def random_layer(choose, width):
    groups = choose([count for count in (1, 2, 4, width) if width % count == 0])
    out = choose([6, 8, 12, 16])
    return choose(
        [
            lambda: nn.Conv2d(width, out, 3, padding=1),
            lambda: nn.Conv2d(width, out, 1, bias=False),
            lambda: nn.Conv2d(width, width, 1),
            lambda: nn.ConvTranspose2d(width, out, 1),
            lambda: nn.Conv2d(width, groups * choose([1, 2]), 3, padding=1, groups=groups),
            lambda: nn.BatchNorm2d(width),
            lambda: nn.GroupNorm(groups, width),
            lambda: nn.PReLU(width),
        ]
    )()


# Each takes attention's result, as (batch, heads, tokens, channels).
ON_HEADS = {
    "first counts double": lambda x: torch.cat([2 * x[:, :1], x[:, 1:]], 1),
    "flip": lambda x: x.flip(1),
    "slopes": lambda x: x * torch.linspace(1, 2, x.shape[1]).view(-1, 1, 1),
    "softmax": lambda x: x.softmax(1),
    "by count": lambda x: x / x.shape[1],
    "swap with channels": lambda x: x.transpose(1, 3).reshape(x.shape),
    "scramble": lambda x: x.transpose(1, 2).reshape(x.shape),
    "gelu": F.gelu,
}


class MovesHeads(models.Fused):
    def __init__(self, width, heads, name):
        super().__init__(width, heads)
        self.name = name

    def merge(self, x):
        return super().merge(ON_HEADS[self.name](x))


class AttentionBlock(nn.Module):
    """Attention over the pixels of a map, with or without a norm and a skip connection."""

    def __init__(self, choose, width):
        super().__init__()
        heads = choose([count for count in (1, 2, 3, 3, 4, 4, 6) if width % count == 0])
        kind = choose([*models.INDEPENDENT_HEADS, *models.FIXED_HEADS, *[models.SizedByInput, MovesHeads] * 3])
        self.attn = MovesHeads(width, heads, choose(list(ON_HEADS))) if kind is MovesHeads else kind(width, heads)
        self.norm, self.skips = choose([nn.LayerNorm, nn.Identity])(width), choose([True, False])

    def forward(self, x):
        mixed = self.attn(self.norm(x.flatten(2).mT)).mT.unflatten(2, (4, 4))
        return x + mixed if self.skips else mixed


# Each takes a block and its input. Only some leave the input as it is where the branch gives zeros.
JOINS = {
    "plain": lambda block, x: x + block.branch(x),
    "in place": lambda block, x: block.branch(x).add_(x),
    "relu": lambda block, x: F.relu(block.branch(x) + x),
    "tanh": lambda block, x: (x + block.branch(x)).tanh(),
    "post-norm": lambda block, x: block.norm(x + block.branch(x)),
    "norm of the stream": lambda block, x: (x := block.norm(x)) + block.branch(x),
    "scaled branch": lambda block, x: x + block.scale * block.branch(x),
    "scaled shortcut": lambda block, x: x / 2 + block.branch(x),
    "ops around": lambda block, x: x + block.branch(x.sin().mT).mT.sigmoid(),
    "read twice": lambda block, x: (x + (y := block.branch(x))) * y.cos(),
    "run twice": lambda block, x: x + block.branch(x + block.branch(x)),
    "gated": lambda block, x: x + x * block.branch(x).sigmoid(),
}


class ResidualBlock(nn.Module):
    def __init__(self, choose, width):
        super().__init__()
        self.join, self.branch, inner = choose(list(JOINS)), nn.Sequential(), width
        for _ in range(choose([0, 1, 2])):
            self.branch.extend([random_layer(choose, inner), choose([nn.ReLU, nn.Sigmoid, nn.Identity])()])
            inner = self.branch(torch.ones(2, width, 4, 4)).shape[1]
        self.branch.extend([nn.Conv2d(inner, width, 1), choose([nn.BatchNorm2d, nn.Identity])(width)])
        self.norm = nn.BatchNorm2d(width) if "norm" in self.join else None
        self.scale = nn.Parameter(torch.randn(width, 1, 1)) if self.join == "scaled branch" else None

    def forward(self, x):
        return JOINS[self.join](self, x)

    def extra_repr(self):
        return self.join


class RandomGraph(nn.Module):
    def __init__(self, seed, attention=False, residual=False):
        super().__init__()
        generator = random.Random(seed)
        torch.manual_seed(seed)
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 12, 1))
        self.layers, self.nodes = nn.ModuleList(), []
        values = [self.stem(torch.randn(2, 3, 4, 4))]
        while len(self.nodes) < 4 + seed % 9:
            first = generator.choice([len(values) - 1] * 3 + list(range(len(values))))
            width, kind = values[first].shape[1], generator.random()
            if attention and (kind < 0.15 or not self.nodes):
                self.layers.append(AttentionBlock(generator.choice, width))
                node = ("layer", len(self.layers) - 1, first, None)
            elif residual and (kind < 0.35 or not self.nodes):
                self.layers.append(ResidualBlock(generator.choice, width))
                node = ("layer", len(self.layers) - 1, first, None)
            elif kind < 0.5:
                self.layers.append(random_layer(generator.choice, width))
                node = ("layer", len(self.layers) - 1, first, None)
            elif kind < 0.77:
                node = ("unary", generator.choice(list(UNARY)), first, width)
            else:
                node = ("binary", generator.choice(list(BINARY)), first, generator.randrange(len(values)))
            try:
                value = self.run(node, values)
            except (RuntimeError, IndexError):
                if node[0] == "layer":
                    del self.layers[-1]
                continue
            if value.shape[0] == 2 and value.shape[2:] == (4, 4) and 0 < value.shape[1] <= 64:
                self.nodes.append(node)
                values.append(value)
        self.read = sorted({len(values) - 1, generator.randrange(len(values))})
        self.heads = nn.ModuleList(nn.Linear(16 * values[index].shape[1], 3) for index in self.read)

    def run(self, node, values):
        kind, name, first, second = node
        if kind == "layer":
            return self.layers[name](values[first])
        return UNARY[name](values[first], second) if kind == "unary" else BINARY[name](values[first], values[second])

    def forward(self, x):
        values = [self.stem(x)]
        for node in self.nodes:
            values.append(self.run(node, values))
        return [head(values[index].flatten(1)) for head, index in zip(self.heads, self.read, strict=True)]
