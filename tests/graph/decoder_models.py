"""Tiny decoders in plain torch, with their caches, and the modules that train them."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEAD_SIZE = 20, 24, 4


class Turned(nn.Module):
    """A linear layer whose weight is (in, out), as GPT-2 has it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.size = outputs
        self.weight, self.bias = (
            nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5),
            nn.Parameter(torch.randn(outputs)),
        )

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight).view(*x.shape[:-1], self.size)


def heads(x):
    return x.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)


def extended(memory, keys, values):
    return (keys, values) if memory is None else (torch.cat([memory[0], keys], 2), torch.cat([memory[1], values], 2))


def causal(queries, keys):
    return torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril(keys.shape[2] - queries.shape[2])


class Fused(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.split_size, self.qkv, self.out = WIDTH, layer(WIDTH, 3 * WIDTH), layer(WIDTH, WIDTH)

    def forward(self, x, memory, real):
        q, k, v = map(heads, self.qkv(x).split(self.split_size, 2))
        k, v = extended(memory, k, v)
        weights = (q @ k.mT / 2).masked_fill(~causal(q, k), -1e4).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2).contiguous()), (k, v)


class Grouped(nn.Module):
    """Two queries a key. It takes one of three kernels, by whether there is padding and how many queries there are."""

    def __init__(self, layer):
        super().__init__()
        self.q, self.k, self.v = layer(WIDTH, WIDTH), layer(WIDTH, WIDTH // 2), layer(WIDTH, WIDTH // 2)
        self.out = layer(WIDTH, WIDTH)

    def forward(self, x, memory, real):
        q, (k, v) = heads(self.q(x)), extended(memory, heads(self.k(x)), heads(self.v(x)))
        if x.shape[1] == 1:
            mixed = F.scaled_dot_product_attention(q.reshape(len(x), -1, 2, HEAD_SIZE), k, v).reshape(q.shape)
        elif real.all():
            mixed = F.scaled_dot_product_attention(q, k, v, causal(q, k), enable_gqa=True)
        else:
            repeated = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
            mixed = F.scaled_dot_product_attention(q, *repeated, causal(q, k) & real[:, None, None])
        return self.out(mixed.transpose(1, 2).flatten(2)), (k, v)


class Block(nn.Module):
    def __init__(self, attention, layer):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), attention(layer)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), layer(WIDTH, 64), nn.GELU(), layer(64, WIDTH))

    def forward(self, x, memory, real):
        mixed, memory = self.attention(self.norm(x), memory, real)
        x = x + mixed
        return x + self.mlp(x), memory


class Decoder(nn.Module):
    """No name in it says "cache". Word 0 is padding."""

    def __init__(self, attention=Fused, layer=nn.Linear, returns_memory=True):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(32, WIDTH)
        self.blocks = nn.ModuleList(Block(attention, layer) for _ in range(2))
        self.head, self.returns_memory = nn.Linear(WIDTH, WORDS), returns_memory

    def forward(self, ids, memory=None):
        start = memory[0][0].shape[2] if memory else 0
        x, kept = self.words(ids) + self.places(start + torch.arange(ids.shape[1])), []
        for block, own in zip(self.blocks, memory or [None] * 2, strict=True):
            x, own = block(x, own, ids != 0)
            kept.append(own)
        return self.head(x), kept if self.returns_memory else None

    @torch.no_grad()
    def generate(self, ids, use_memory=True):
        memory = None
        for _ in range(3):
            logits, memory = self(ids[:, -1:], memory) if memory and use_memory else self(ids)
            ids = torch.cat([ids, 1 + logits[:, -1:, 1:].argmax(2)], 1)
        return ids


def texts(samples=8, padding=0):
    ids = torch.randint(1, WORDS, (samples, 7))
    ids[0, 7 - padding :] = 0
    return ids


class Language(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.generated = net, []

    def forward(self, ids):
        return self.net(ids)

    def training_step(self, ids, batch_idx):
        return F.cross_entropy(self.net(ids)[0][:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)

    def validation_step(self, ids, batch_idx):
        self.generated.append([self.net.generate(ids, use_memory) for use_memory in (True, False)])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
