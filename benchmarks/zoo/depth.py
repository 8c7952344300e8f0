"""How the time for tracing and rehearsal grows with depth."""

import time

import torch
from torchvision.models.resnet import BasicBlock, ResNet

import prunekit
from benchmarks.pages import markdown_table


def row(blocks):
    model, started = ResNet(BasicBlock, [blocks] * 4), time.process_time()
    layers = len(prunekit.trace(model, torch.rand(1, 3, 64, 64)).graph.layers)
    seconds = time.process_time() - started
    return [str(layers), f"{seconds:.1f}", f"{1000 * seconds / layers:.0f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    row(1)  # the first trace also loads parts of torch
    text = markdown_table(["Layers", "Seconds", "Milliseconds a layer"], [row(blocks) for blocks in (2, 8, 26)])
    print(text)
