"""Tiny transformers: attention in each way that people write it, and the libraries' own models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import VisionTransformer

HEADS, HEAD_SIZE = 4, 6
WIDTH = HEADS * HEAD_SIZE


class Fused(nn.Module):
    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.num_heads, self.head_dim, self.inner_dim = heads, width // heads, width
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def split(self, x):
        return self.qkv(x).reshape(*x.shape[:2], 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4)

    def merge(self, x):
        return self.proj(x.transpose(1, 2).reshape(x.shape[0], -1, self.inner_dim))

    def forward(self, x):
        return self.merge(F.scaled_dot_product_attention(*self.split(x)))


class WithBiasAndNorms(Fused):
    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__(width, heads)
        self.bias = nn.Parameter(torch.randn(heads, 16, 16))
        self.q_norm, self.k_norm = nn.LayerNorm(self.head_dim), nn.LayerNorm(self.head_dim)

    def forward(self, x):
        q, k, v = self.split(x)
        return self.merge((self.q_norm(q) @ self.k_norm(k).mT * self.head_dim**-0.5 + self.bias).softmax(-1) @ v)


class Rotary(Fused):
    def forward(self, x):
        q, k, v = self.split(x)
        angles = torch.arange(x.shape[1])[:, None] / 3.0 ** torch.arange(self.head_dim // 2).repeat(2)
        q, k = (
            t * angles.cos() + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * angles.sin() for t in (q, k)
        )
        return self.merge(F.scaled_dot_product_attention(q, k, v))


class Einsum(nn.Module):
    """As with einops: chunks, a short name, and an output that is as wide as it comes."""

    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.heads, self.to_qkv, self.to_out = heads, nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (self.heads, -1)) for t in self.to_qkv(x).chunk(3, dim=-1))
        weights = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
        return self.to_out(torch.einsum("...hij,...jhd->...ihd", weights, v).flatten(2))


class Batched(nn.Module):
    """Cross attention to half of the tokens, with the heads folded into the batch."""

    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.nhead, self.d = heads, width // heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        x, batch = x.transpose(0, 1), len(x)
        pairs = (self.q, x), (self.k, x[::2]), (self.v, x[::2])
        q, k, v = (layer(t).reshape(-1, batch * self.nhead, self.d).transpose(0, 1) for layer, t in pairs)
        mixed = torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)
        return self.out(mixed.transpose(0, 1).reshape(len(x), batch, -1).transpose(0, 1))


class GroupedQuery(nn.Module):
    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.num_heads, self.num_kv_heads, self.head_dim = 2 * heads, heads, width // heads
        self.q, self.kv, self.out = (
            nn.Linear(width, 2 * width),
            nn.Linear(width, 2 * width),
            nn.Linear(2 * width, width),
        )

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def forward(self, x):
        q = self.q(x).unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
        k, v = self.kv(x).unflatten(2, (2, self.num_kv_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class RepeatedKeys(GroupedQuery):
    def attend(self, q, k, v):
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
        return (q @ k.mT).softmax(-1) @ v


class SplitByWidth(nn.Module):
    """One number, `n_embd`, that equals the embedding and means the heads' channels."""

    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.n_head, self.n_embd = heads, width
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (t.unflatten(2, (self.n_head, -1)).transpose(1, 2) for t in self.c_attn(x).split(self.n_embd, 2))
        return self.c_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1, self.n_embd))


class Stock(nn.Module):
    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[0]


class StockCross(nn.Module):
    def __init__(self, width=WIDTH, heads=HEADS):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, add_bias_kv=True, add_zero_attn=True)

    def forward(self, x):
        x = x.transpose(0, 1)
        return self.attention(x, x[::2], x[1::2], need_weights=False)[0].transpose(0, 1)


class SizedByInput(Fused):
    """Its heads must add up to its input's width."""

    def forward(self, x):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.num_heads, width // self.num_heads).permute(2, 0, 3, 1, 4)
        return self.proj(((q @ k.mT * 0.4).softmax(-1) @ v).transpose(1, 2).reshape(batch, tokens, width))


class LiteralHeads(Fused):
    def split(self, x):
        return self.qkv(x).reshape(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)


class ScaledByHeads(Fused):
    def forward(self, x):
        return super().forward(x) / self.num_heads


class UsesMeanWeights(Stock):
    def forward(self, x):
        output, weights = self.attention(x, x, x)
        return output + weights @ x.detach().mean(2, keepdim=True).tanh()


INDEPENDENT_HEADS = [
    *(Fused, WithBiasAndNorms, Rotary, Einsum, Batched, GroupedQuery, RepeatedKeys, SplitByWidth, Stock, StockCross)
]
FIXED_HEADS = [LiteralHeads, ScaledByHeads, UsesMeanWeights]


class Block(nn.Module):
    def __init__(self, attention, width):
        super().__init__()
        self.norm, self.attn, self.scale = nn.LayerNorm(width), attention, nn.Parameter(torch.ones(width))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))

    def forward(self, x):
        x = x + self.attn(self.norm(x)) * self.scale
        return x + self.mlp(x)


class Transformer(nn.Module):
    """For images of 12 x 20: 15 patches and a class token."""

    def __init__(self, attention=Fused, width=WIDTH, heads=HEADS, depth=2):
        super().__init__()
        self.embed = nn.Conv2d(3, width, 4, 4)
        self.token, self.positions = (nn.Parameter(torch.randn(1, count, width)) for count in (1, 16))
        self.blocks = nn.Sequential(*(Block(attention(width, heads), width) for _ in range(depth)))
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), self.embed(x).flatten(2).mT], 1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


def timm_model(name, **options):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=5, **options)


def transformers_model(model, config, **options):
    def build():
        library = pytest.importorskip("transformers")
        return getattr(library, model)(getattr(library, config)(**options))

    return build


def detr():
    library = pytest.importorskip("transformers")
    backbone = library.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
    options = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    return library.DetrForObjectDetection(
        library.DetrConfig(backbone_config=backbone, d_model=64, num_queries=6, **options)
    )


def torchvision_vit():
    model = VisionTransformer(32, 4, num_layers=2, num_heads=4, hidden_dim=48, mlp_dim=192, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model


_VIT = {"img_size": 32, "patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 4}
_SWIN = {"patch_size": 2, "embed_dim": 24, "depths": (2, 1), "num_heads": (3, 6), "window_size": 4}
_HF_VIT = {"image_size": 32, "patch_size": 4, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_SEGFORMER = {"num_encoder_blocks": 2, "depths": [1, 2], "sr_ratios": [2, 1], "hidden_sizes": [16, 48]}
_SEGFORMER |= {"patch_sizes": [3, 3], "strides": [2, 2], "num_attention_heads": [1, 4], "mlp_ratios": [4, 4]}

# For images of 32 x 32.
LIBRARY_MODELS = {
    "timm ViT": timm_model("vit_tiny_patch16_224", **_VIT),
    "timm DeiT": timm_model("deit_tiny_distilled_patch16_224", **_VIT),
    "timm Swin": timm_model("swin_tiny_patch4_window7_224", img_size=32, **_SWIN),
    "timm BEiT": timm_model("beit_base_patch16_224", **_VIT),
    "timm EVA-02": timm_model("eva02_tiny_patch14_224", **_VIT),
    "torchvision ViT": torchvision_vit,
    "transformers ViT": transformers_model("ViTForImageClassification", "ViTConfig", intermediate_size=192, **_HF_VIT),
    "transformers DINOv2": transformers_model("Dinov2Model", "Dinov2Config", **_HF_VIT),
    "transformers Swin": transformers_model("SwinForImageClassification", "SwinConfig", image_size=32, **_SWIN),
    "transformers SegFormer": transformers_model(
        "SegformerForSemanticSegmentation", "SegformerConfig", decoder_hidden_size=32, **_SEGFORMER
    ),
    "transformers CLIP": transformers_model(
        "CLIPVisionModelWithProjection", "CLIPVisionConfig", intermediate_size=192, projection_dim=8, **_HF_VIT
    ),
    "transformers DETR": detr,
}
