"""Small models around the layers that need more than a convolution's rule. Each takes images of 3 x 6 x 6."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.ops import DeformConv2d

from tests.graph.test_coupling import Around, X, conv
from tests.oracles import flat, randomized


class Deformable(nn.Module):
    def __init__(self, inputs, outputs, offset_groups=1, masked=False, **options):
        super().__init__()
        self.offsets = nn.Conv2d(inputs, (18 + 9 * masked) * offset_groups, 3, options.get("stride", 1), 1)
        self.conv, self.masked = DeformConv2d(inputs, outputs, 3, padding=1, **options), masked

    def forward(self, x):
        if not self.masked:
            return self.conv(x, self.offsets(x))
        first, second, mask = self.offsets(x).chunk(3, 1)
        return self.conv(x, torch.cat([first, second], 1), mask.sigmoid())


class CBAM(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Flatten(), nn.Linear(width, 4), nn.ReLU(), nn.Linear(4, width))
        self.spatial = conv(2, 1, 3)

    def forward(self, x):
        gate = self.mlp(F.adaptive_avg_pool2d(x, 1)) + self.mlp(F.adaptive_max_pool2d(x, 1))
        x = x * gate.sigmoid().unsqueeze(2).unsqueeze(3).expand_as(x)
        pooled = torch.cat([torch.max(x, 1)[0].unsqueeze(1), torch.mean(x, dim=1, keepdim=True)], 1)
        return x * self.spatial(pooled).sigmoid()


class LayerNorm(nn.Module):
    """As ConvNeXt's authors write it for channels first."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.normalized_shape = (width,)

    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True).add_(1e-6)))


class StandardisedConv(nn.Conv2d):
    def forward(self, x):
        var, mean = torch.var_mean(self.weight, dim=[1, 2, 3], keepdim=True, unbiased=False)
        return F.conv2d(x, (self.weight - mean) / torch.sqrt(var + 1e-5), self.bias)


class C2f(nn.Module):
    """As YOLO's block, which chunks when it trains, and splits by a stored size when it is exported."""

    def __init__(self, width, splits=False):
        super().__init__()
        self.c, self.splits = width, splits
        self.cv1, self.cv2 = conv(width, 2 * width), conv(3 * width, width)
        self.block = nn.Sequential(conv(width, width, 3), nn.SiLU(), conv(width, width, 3))

    def forward(self, x):
        x = F.silu(self.cv1(x))
        parts = list(x.split((self.c, self.c), 1) if self.splits else x.chunk(2, 1))
        return self.cv2(torch.cat([*parts, parts[-1] + self.block(parts[-1])], 1))


class PartialConv(nn.Module):
    """As FasterNet's block, which convolves only some channels."""

    def __init__(self, width, convolved):
        super().__init__()
        self.dim_conv, self.dim_untouched, self.conv = convolved, width - convolved, conv(convolved, convolved, 3)

    def forward(self, x):
        first, rest = torch.split(x, [self.dim_conv, self.dim_untouched], dim=1)
        return torch.cat([self.conv(first), rest], 1)


def old_weight_norm(layer, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return torch.nn.utils.weight_norm(layer, **options)


def through(*layers, width=16):
    return Around(lambda m, x: m.op(x), width, op=nn.Sequential(*layers))


def channels_last(layer):
    return Around(lambda m, x: m.op(x.movedim(1, -1)).movedim(-1, 1), op=layer)


def on_columns(run, layer, width, **parts):
    """`run` gets the image's columns as a sequence, (batch, time, channels)."""
    return Around(lambda m, x: run(m, x.mean(2).mT), last=nn.Linear(width, 4), op=layer, **parts)


def packed(m, x):
    lengths = 3 + torch.arange(len(x)) % 4
    output, last = m.op(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True)[0].sum(1) + torch.cat([last[-2], last[-1]], 1)


def stepped(m, x):
    state = None
    for step in x.unbind(1):
        state = m.op(step, state)
    return state if isinstance(state, torch.Tensor) else state[0]


def outputs(m, x):
    return m.op(x)[0]


# Pruning these equals zeroing the removed weights.
EXACT = {
    "deformable": lambda: through(Deformable(16, 16), nn.ReLU(), Deformable(16, 16, bias=False)),
    "deformable with a mask and sets of offsets": lambda: through(Deformable(16, 16, 2, masked=True, stride=2)),
    "grouped deformable": lambda: through(Deformable(16, 16, groups=4)),
    "lstm": lambda: on_columns(
        lambda m, x: m.op(x.transpose(0, 1))[0].transpose(0, 1), nn.LSTM(16, 24, 2, bidirectional=True), 48
    ),
    "lstm's last state": lambda: on_columns(lambda m, x: m.op(x)[1][0][-1], nn.LSTM(16, 24, batch_first=True), 24),
    "lstm with a projection": lambda: on_columns(outputs, nn.LSTM(16, 12, 2, batch_first=True, proj_size=8), 8),
    "gru without biases": lambda: on_columns(outputs, nn.GRU(16, 24, 2, bias=False, batch_first=True), 24),
    "packed gru": lambda: on_columns(packed, nn.GRU(16, 24, 2, bidirectional=True), 48),
    "rnn with a learned first state, one step": lambda: on_columns(
        lambda m, x: m.op(x[:, :1], m.first_state.expand(-1, len(x), -1))[0],
        nn.RNN(16, 24, nonlinearity="relu", batch_first=True),
        24,
        first_state=nn.Parameter(torch.rand(1, 1, 24)),
    ),
    "lstm cell": lambda: on_columns(stepped, nn.LSTMCell(16, 24), 24),
    "gru cell": lambda: on_columns(stepped, nn.GRUCell(16, 24), 24),
    "rnn cell": lambda: on_columns(stepped, nn.RNNCell(16, 24), 24),
    "chunks": lambda: through(C2f(16)),
    "split by a stored size": lambda: through(C2f(16, splits=True)),
    "split by unequal stored sizes": lambda: through(PartialConv(16, 6)),
    "unit length by hand": lambda: Around(lambda m, x: x / (x.pow(2).sum(1, keepdim=True) + 1e-6).sqrt()),
}
# These take statistics over the channels that are left.
NORMALISED = {
    "cbam": lambda: through(CBAM(16), conv(16, 16), nn.ReLU(), CBAM(16)),
    "gate from maxima of negative values": lambda: Around(lambda m, x: x * (-1 - x).amax(1, keepdim=True).tanh()),
    "gates side by side": lambda: Around(
        lambda m, x: m.op(x).sigmoid() * x * x.mean(1, keepdim=True).sigmoid(), op=conv(16, 16)
    ),
    "layer norm without weights": lambda: channels_last(nn.LayerNorm(16, elementwise_affine=False)),
    "layer norm by hand": lambda: through(LayerNorm(16)),
    "layer norm by hand, channels last": lambda: Around(
        lambda m, x: ((y := x.movedim(1, -1)) - y.mean(-1, True)).div(y.std(-1, keepdim=True) + 0.1).movedim(-1, 1)
    ),
    "rms norm by hand": lambda: channels_last(RMSNorm(16)),
    "rms norm": lambda: channels_last(nn.RMSNorm(16, eps=1e-6)),
    "one norm group": lambda: through(nn.GroupNorm(1, 16)),
    "standardised weights": lambda: through(StandardisedConv(16, 16, 1), nn.ReLU()),
    "weight norm": lambda: through(
        parametrizations.weight_norm(conv(16, 16, 3)), parametrizations.weight_norm(conv(16, 16, 3, groups=16))
    ),
    "weight norm as a hook": lambda: through(
        old_weight_norm(conv(16, 16, 3)), old_weight_norm(nn.ConvTranspose2d(16, 16, 1), dim=None)
    ),
    "weight norm in a gru": lambda: on_columns(
        outputs, parametrizations.weight_norm(nn.GRU(16, 24, batch_first=True), "weight_hh_l0"), 24
    ),
}
CASES = EXACT | NORMALISED


def built(case):
    torch.manual_seed(0)
    return randomized(CASES[case]())


def assert_same(actual, expected, tolerance=1e-4, x=X):
    with torch.no_grad():
        torch.testing.assert_close(flat(actual(x)), flat(expected(x)), atol=tolerance, rtol=tolerance)
