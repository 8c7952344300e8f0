"""Only real positions count, however a model or a loss marks the others."""

import copy

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration
from tests.modules import fit
from tests.pruning.lasso.support import assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have lost")
WORDS, WIDTH, LENGTH = 50, 16, 10


def sentences(filler, length=LENGTH, count=64):
    """The same sentences, with this word under the padding, or random ones if it is None. Also their lengths."""
    generator = torch.Generator().manual_seed(1)
    ids, lengths = (torch.randint(*span, generator=generator) for span in ((1, WORDS, (count, 16)), (2, 9, (count,))))
    real = torch.arange(16) < lengths[:, None]
    return (ids if filler is None else ids.where(real, filler))[:, :length], lengths


def real_of(ids, lengths):
    return torch.arange(ids.shape[1]) < lengths[:, None]


class Text(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, outputs)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 64, 0, batch_first=True)


class Encoder(Text):
    def forward(self, ids, lengths):
        return self.head(self.block(self.embed(ids), src_key_padding_mask=~real_of(ids, lengths))[:, 0])


class Tagger(Text):
    def forward(self, ids, lengths):
        return self.head(self.block(self.embed(ids), src_key_padding_mask=~real_of(ids, lengths)))


class Backbone(Text):
    def __init__(self):
        super().__init__()
        del self.head

    def forward(self, ids, lengths):
        return self.block(self.embed(ids), src_key_padding_mask=~real_of(ids, lengths))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))


class Pooled(Plain):
    def forward(self, ids, lengths):
        return self.head((self.mlp(self.embed(ids)) * real_of(ids, lengths)[..., None]).sum(1) / lengths[:, None])


class ByHand(Plain):
    def forward(self, ids, lengths):
        x = self.mlp(self.embed(ids))
        scores = (x @ x.mT).masked_fill(~real_of(ids, lengths)[:, None], -1e9)
        return self.head((scores.softmax(-1) @ x)[:, 0])


class Packed(Plain):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.mlp(self.embed(ids)), lengths, True, enforce_sorted=False)
        return self.head(self.rnn(packed)[1][0])


def pruned(dense, ids, lengths, kind=prunekit.AutoPruner):
    pruner = kind(model := copy.deepcopy(dense), (ids[:1], lengths[:1]), keep=0.6, round_to=2)
    pruner.prune(zip(ids.split(32), lengths.split(32), strict=True), progress=False)
    return model, pruner


@pytest.mark.parametrize("kind", [Encoder, Tagger, Backbone, Pooled, ByHand, Packed])
def test_what_lies_under_a_mask_decides_nothing(kind):
    dense = kind().eval()
    (one, first), (other, second) = (pruned(dense, *sentences(filler)) for filler in (0, None))
    assert_same_weights(one, other, 1e-4)
    assert (first.moved, first.agreement) == (pytest.approx(second.moved, rel=1e-3), second.agreement)


def test_nor_for_lasso():
    dense = Encoder().eval()
    assert_same_weights(*(pruned(dense, *sentences(filler), prunekit.LassoPruner)[0] for filler in (0, None)), 1e-4)


def test_agreement_is_the_share_of_the_real_tokens():
    dense, (ids, lengths) = Tagger(outputs=7).eval(), sentences(0, length=16)
    model, pruner = pruned(dense, ids, lengths)
    batches = [Program.of(batch) for batch in zip(ids.split(32), lengths.split(32), strict=True)]
    with Calibration(dense, batches) as samples, torch.no_grad():
        held = [batch.program().steps[0].args for batch in samples.split(8)[1]]
        same = torch.cat([(model(*x).argmax(2) == dense(*x).argmax(2))[real_of(*x)] for x in held])
    assert 0 < pruner.agreement == pytest.approx(same.float().mean().item())


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 32, 0, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, 4, 32, 0, batch_first=True)

    def forward(self, source, target):
        memory = self.encoder(self.embed(source), src_key_padding_mask=source == 0)
        masks = {"tgt_key_padding_mask": target == 0, "memory_key_padding_mask": source == 0}
        return self.head(self.decoder(self.embed(target), memory, **masks))


def test_an_encoder_and_a_decoder_of_one_length_each_have_their_own_padding():
    source = sentences(0, count=8)[0]
    with Calibration(Translator(), [Program.of((source, target := source.flip(0)))]) as samples:
        (batch,) = samples.whole()
    assert [mask.tolist() for mask in batch.real.masks.values()] == [(x != 0).tolist() for x in (source, target)]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.ReLU(), nn.Conv2d(8, WIDTH, 2, 2))
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 32, 0, batch_first=True)

    def forward(self, images, inside):
        x = self.stem(images)
        outside = F.interpolate(inside[:, None], x.shape[2:]).flatten(1) == 0
        return self.block(x.flatten(2).mT, src_key_padding_mask=outside)[:, 0]


def test_a_padded_images_mask_reaches_the_maps_ahead_of_its_attention():
    inside = torch.ones(4, 8, 16)
    inside[1, :, 8:] = inside[2, 4:] = 0
    with Calibration(Detector(), [Program.of((torch.randn(4, 3, 8, 16), inside))]) as samples:
        (batch,) = samples.whole()
    assert torch.equal(batch.real.at(None, (4, 8), is_map=True), inside[:, ::2, ::2].flatten(1).bool())


class LanguageModel(pl.LightningModule):
    """It has no mask but its loss's."""

    def __init__(self):
        super().__init__()
        self.net = Text(outputs=WORDS)

    def training_step(self, batch, batch_idx):
        ids, lengths = batch
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        logits = self.net.head(self.net.block(self.net.embed(ids), causal))
        return F.cross_entropy(logits[:, :-1].mT, ids.where(real_of(ids, lengths), -100)[:, 1:])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def batches_of(ids, lengths, size=32):
    return list(zip(ids.split(size), lengths.split(size), strict=True))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: prunekit.AutoPruningCallback(keep=0.7, round_to=2, start_step=0),
        lambda: prunekit.GroupFisherPruningCallback(keep=0.7, round_to=2, interval=1),
    ],
)
def test_positions_that_follow_the_last_that_the_loss_counts_decide_nothing(callback):
    modules = [dense := LanguageModel(), copy.deepcopy(dense)]
    for module, filler in zip(modules, (0, None), strict=True):
        torch.manual_seed(0)
        fit(module, callback(), data=batches_of(*sentences(filler)), max_epochs=4)
    assert modules[0].net.block.linear1.out_features < 64
    assert_same_weights(*modules, 1e-4)


def test_the_budget_is_counted_at_the_median_length_and_the_verdict_says_so():
    data = [sentences(0, length, count=8) for length in (16, 9, 10, 11, 12)]
    callback = prunekit.AutoPruningCallback(keep=0.7, round_to=2, start_step=0)
    fit(LanguageModel(), callback, data=data, max_epochs=1)
    assert callback.plan.input_shapes[0] == [1, 11]
    assert "of its FLOPs at a length of 11," in str(callback.verdict)
