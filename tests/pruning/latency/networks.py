import torch
from torch import nn

X = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def chain(*widths):
    widths = widths or (64, 96, 64)
    layers = []
    for inputs, outputs in zip((3, *widths), widths, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 4))


def widths(net):
    return [layer.out_channels for layer in net.modules() if isinstance(layer, nn.Conv2d)]


class Detector(nn.Module):
    """Takes a list of images, and sorts the scores over a threshold: 256 of them while it is dense, and none if cut."""

    def __init__(self):
        super().__init__()
        self.body, self.head = chain()[:9], nn.Conv2d(64, 4, 1, bias=False)
        nn.init.constant_(self.body[7].weight, 0)
        nn.init.constant_(self.body[7].bias, 1)
        nn.init.constant_(self.head.weight, 1)
        self.threshold = 63.5

    def forward(self, images):
        scores = self.head(self.body(torch.stack(images))).flatten()
        return scores[scores > self.threshold].sort().values
