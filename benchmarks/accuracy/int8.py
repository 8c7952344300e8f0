"""Top-1 accuracy of two pretrained classifiers, in float and in INT8. `--data` is the ImageNet sample."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

import prunekit

MODELS = ("mobilenetv3_large_100.ra_in1k", "resnet18.a1_in1k")


def read(root, split, count=None):
    with (root / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["file"].startswith(split)]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]
    images = torch.stack([to_tensor(Image.open(root / row["file"]).convert("RGB")) for row in rows])
    labels = torch.tensor([int(row["label"]) for row in rows])
    return normalize(images, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD), labels


def log_probabilities(path, images):
    session = onnxruntime.InferenceSession(path)
    logits = [session.run(None, {"input": image[None].numpy()})[0] for image in images]
    return torch.from_numpy(np.concatenate(logits)).log_softmax(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    root = parser.parse_args().data
    (calibration, _), (images, labels) = read(root, "calibration", 128), read(root, "test")
    for name in MODELS:
        model = timm.create_model(name, pretrained=True)
        with tempfile.TemporaryDirectory() as folder:
            prunekit.export(model, calibration[:1], f"{folder}/float.onnx")
            written = prunekit.export(model, calibration[:1], f"{folder}/int8.onnx", int8=calibration.split(32))
            in_float, in_int8 = (log_probabilities(f"{folder}/{kind}.onnx", images) for kind in ("float", "int8"))
        scores = [f"{(each.argmax(1) == labels).float().mean():.1%}" for each in (in_float, in_int8)]
        divergence = F.kl_div(in_int8, in_float, log_target=True, reduction="batchmean")
        print(name, *scores, f"KL {divergence:.3f}", written.int8)
