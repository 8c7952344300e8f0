"""The transformers of the zoo, untrained. They have their published widths and heads, and fewer layers."""

import torch
from torch import nn
from torchvision.models import VisionTransformer

DEPTH, CLASSES = 2, 10
STAGES = [2, 1, 1, 1]  # two blocks in the first, so that one has shifted windows


class HandWrittenBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.norm, self.to_qkv, self.to_out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (part.view(*x.shape[:2], self.heads, -1) for part in self.to_qkv(self.norm(x)).chunk(3, dim=-1))
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) * self.scale).softmax(dim=-1)
        x = x + self.to_out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        return x + self.mlp(x)


class HandWritten(nn.Module):
    def __init__(self, width=192, heads=6):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, width, 16, 16), nn.Parameter(torch.randn(1, 64, width))
        self.blocks = nn.Sequential(*(HandWrittenBlock(width, heads) for _ in range(DEPTH)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.head(self.blocks(self.patches(x).flatten(2).transpose(1, 2) + self.positions).mean(1))


def from_timm(name, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=CLASSES, **options)

    return build


def from_transformers(name, **options):
    def build():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(num_labels=CLASSES, **options))

    return build


SMALL = {"hidden_size": 384, "num_attention_heads": 6, "num_hidden_layers": DEPTH}
RESNET_10 = {
    "model_type": "resnet",
    "layer_type": "basic",
    "depths": [1, 1, 1, 1],
    "hidden_sizes": [64, 128, 256, 512],
    "out_features": ["stage4"],
}
# By name: how to build it, and the size of its images.
TRANSFORMERS = {
    "timm ViT-S": (from_timm("vit_small_patch16_224", depth=DEPTH), 224),
    "timm DeiT-S, distilled": (from_timm("deit_small_distilled_patch16_224", depth=DEPTH), 224),
    "timm Swin-T": (from_timm("swin_tiny_patch4_window7_224", depths=STAGES), 224),
    "timm BEiT-B": (from_timm("beit_base_patch16_224", depth=DEPTH), 224),
    "timm EVA-02-S": (from_timm("eva02_small_patch14_224", depth=DEPTH), 224),
    "torchvision ViT-B/32": (lambda: VisionTransformer(224, 32, DEPTH, 12, 768, 3072, num_classes=CLASSES), 224),
    "transformers ViT-S": (from_transformers("ViTForImageClassification", intermediate_size=1536, **SMALL), 224),
    "transformers DINOv2-S": (from_transformers("Dinov2ForImageClassification", **SMALL), 224),
    "transformers Swin-T": (from_transformers("SwinForImageClassification", depths=STAGES), 224),
    "transformers SegFormer-B0": (from_transformers("SegformerForSemanticSegmentation", depths=[1, 1, 1, 1]), 128),
    "transformers CLIP ViT-B/32": (from_transformers("CLIPVisionModelWithProjection", num_hidden_layers=DEPTH), 224),
    "transformers DETR": (
        from_transformers(
            "DetrForObjectDetection", encoder_layers=DEPTH, decoder_layers=DEPTH, backbone_config=RESNET_10
        ),
        128,
    ),
    "hand-written": (HandWritten, 128),
}
