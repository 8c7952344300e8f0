"""The models of the sweeps, and how to build them and their inputs."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks.zoo.transformer_models import TRANSFORMERS

# A row is a family. The first model of each also goes through the Group Fisher callback.
FAMILIES = """
lenet_view400
alexnet
vgg11_bn vgg11
resnet18 resnet50
resnext50_32x4d
densenet121
googlenet
inception_v3
squeezenet1_1
mobilenet_v3_small mobilenet_v2
mnasnet0_5
efficientnet_b0 efficientnet_v2_s
regnet_y_400mf regnet_x_400mf
shufflenet_v2_x0_5
timm/convnext_atto convnext_tiny
timm/vit_tiny_patch16_224 vit_b_32
swin_t
maxvit_t
fcn_resnet50
deeplabv3_mobilenet_v3_large
lraspp_mobilenet_v3_large
retinanet_resnet50_fpn_v2 retinanet_resnet50_fpn
fcos_resnet50_fpn
ssd300_vgg16
ssdlite320_mobilenet_v3_large
fasterrcnn_mobilenet_v3_large_fpn fasterrcnn_resnet50_fpn
maskrcnn_resnet50_fpn
keypointrcnn_resnet50_fpn
r3d_18
timm/mobilevit_xxs
timm/ghostnet_050
timm/res2net50_48w_2s
timm/resnest14d
timm/repvgg_a0
timm/mixer_s32_224
timm/nf_regnet_b0
timm/dla34
"""
ZOO = FAMILIES.split()
ONE_OF_EACH_FAMILY = [row.split()[0] for row in FAMILIES.strip().splitlines()]

TIMM = """
beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_1024_20_ks9_p14 convnextv2_atto
crossvit_tiny_240 cs3darknet_s davit_tiny deit_tiny_distilled_patch16_224 dpn68 edgenext_xx_small efficientformer_l1
efficientvit_b0 ese_vovnet19b_dw eva02_tiny_patch14_224 fastvit_t8 fbnetc_100 focalnet_tiny_srf gcvit_xxtiny gernet_s
gmlp_ti16_224 hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto lcnet_050 legacy_xception levit_128s
mambaout_femto mixnet_s mobileone_s0 pit_ti_224 poolformer_s12 pvt_v2_b0 repghostnet_050 repvit_m0_9 resmlp_12_224
resnetv2_50x1_bit rexnet_100 selecsls42b skresnet18 starnet_s050 tiny_vit_5m_224 visformer_tiny xcit_nano_12_p16_224
"""
FURTHER = [f"timm/{name}" for name in TIMM.split()] + ["hf/microsoft/resnet-50", "hf/facebook/dinov2-small"]

DETECTORS = torchvision.models.list_models(torchvision.models.detection)
SEGMENTERS = torchvision.models.list_models(torchvision.models.segmentation)
SHAPES = {
    "lenet_view400": (1, 32, 32),
    "inception_v3": (3, 299, 299),
    "r3d_18": (3, 4, 32, 32),
    **dict.fromkeys(("vit_b_32", "maxvit_t", "timm/vit_tiny_patch16_224", "timm/mixer_s32_224"), (3, 224, 224)),
    **dict.fromkeys(DETECTORS, (3, 128, 128)),
    **{name: (3, size, size) for name, (_, size) in TRANSFORMERS.items()},
}


class LeNet(nn.Module):
    """As tutorials write it, with the size of the flattened map spelled out."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2).view(-1, 400)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


def build(name):
    """Weights that start at zero, or next to it, get values: they would hide their whole branch from every check."""
    model = architecture(name)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "bias" not in key and parameter.abs().max() < 1e-3:
                parameter.uniform_(-0.2, 0.2)
    return model


def architecture(name):
    if name in TRANSFORMERS:
        return TRANSFORMERS[name][0]()
    if name == "lenet_view400":
        return LeNet()
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"))
    if name.startswith("hf/"):
        import transformers

        return transformers.AutoModelForImageClassification.from_pretrained(name.removeprefix("hf/"))
    options = {"weights_backbone": None} if name in DETECTORS + SEGMENTERS else {}
    if name in DETECTORS and not name.startswith("ssd"):
        options |= {"min_size": 128, "max_size": 128}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 20, "box_batch_size_per_image": 8}
        options |= {"box_detections_per_img": 3, "box_score_thresh": 0}
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    return torchvision.models.get_model(name, **options)


def images(name, model, count):
    shape = SHAPES.get(name, (3, 64, 64))
    if name in FURTHER:
        config = getattr(model, "pretrained_cfg", {})
        needs_full_size = config.get("fixed_input_size") or "efficientformer" in name
        shape = config["input_size"] if needs_full_size else (3, 128, 128)
    batch = torch.rand(count, *shape)
    return list(batch) if name in DETECTORS else batch


def training_arguments(name, batch):
    if name not in DETECTORS:
        return (batch,)
    target = {
        "boxes": torch.tensor([[10.0, 20, 90, 100]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 128, 128, dtype=torch.uint8),
        "keypoints": torch.tensor([40.0, 50, 1]).repeat(1, 17, 1),
    }
    return batch, [target] * len(batch)
