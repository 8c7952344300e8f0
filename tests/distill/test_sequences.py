"""Automatic terms on text, speech and padded images: only real positions count, and no cache is compared."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from prunekit import (
    AutoPruningCallback,
    DistillationCallback,
    Distiller,
    GroupFisherPruner,
    GroupFisherPruningCallback,
    PrunekitError,
    PrunekitWarning,
    Term,
)
from prunekit.losses import FeatureMSE, KLDivergence, RelativeMSE
from tests.distill.support import Plain, fit, seeded

WORDS, LENGTHS = 12, torch.tensor([7, 3, 5, 4])
IDS = torch.randint(1, WORDS, (4, 7), generator=torch.Generator().manual_seed(0))


def padded(extra):
    """Token ids with `extra` more positions, the mask of the real ones, and the labels. Padding holds other ids."""
    ids = torch.cat([IDS, torch.randint(WORDS, (4, extra))], 1)
    mask = torch.arange(ids.shape[1]) < LENGTHS[:, None]
    return ids, mask, ids.masked_fill(~mask, -100)


def terms_after_a_change(net, step, first_step=None, **options):
    """The distiller, and its terms once the student's weights have moved, always by the same amounts."""
    student = copy.deepcopy(net)
    with Distiller(student, **options) as distiller:
        for each, is_first in ((first_step or step, True), (step, False)):
            with distiller.watch():
                loss = each(student)
            losses = distiller.losses(loss)
            sum(losses.values(), loss).backward()
            if is_first:
                torch.manual_seed(1)
                for parameter in student.parameters():
                    parameter.data += 0.1 * torch.randn_like(parameter)
    return distiller, {name: value.item() for name, value in losses.items()}


def assert_independent_of_padding(net, step_with):
    """Also where the step that the terms are chosen from has another amount."""
    distiller, expected = terms_after_a_change(net, step_with(0))
    assert len(expected) > 1
    assert min(expected.values()) > 0
    for extra in (2, 9):
        _, found = terms_after_a_change(net, step_with(extra), step_with(11 - extra))
        assert found == pytest.approx(expected, rel=2e-3)
    return distiller, expected


def kl(ours, theirs):
    return F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean").item()


class Block(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))
        self.is_causal = is_causal

    def forward(self, x, mask, cache):
        cache += [self.k(x), self.v(x)]
        allowed = mask[:, None].expand(-1, mask.shape[1], -1)
        allowed = allowed.tril() if self.is_causal else allowed
        return x + self.out(F.scaled_dot_product_attention(self.q(x), *cache[-2:], allowed))


class Transformer(nn.Module):
    def __init__(self, is_causal=True, flattens=False):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, 8), nn.ModuleList(Block(is_causal) for _ in range(2))
        self.norm, self.head, self.flattens = nn.LayerNorm(8), nn.Linear(8, WORDS), flattens

    def features(self, ids, mask, cache):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask, cache)
        return self.norm(x)

    def forward(self, ids, mask):
        x = self.features(ids, mask, cache := [])
        return self.head(x.flatten(0, 1) if self.flattens else x), cache


NEXT_TOKEN = {
    "flattened": lambda z, y: F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), F.pad(y[:, 1:], (0, 1), value=-100)),
    "by-hand": lambda z, y: -z[:, :-1].log_softmax(2).gather(2, y[:, 1:, None].clamp(min=0))[y[:, 1:] >= 0].mean(),
}


@pytest.mark.parametrize(("loss", "flattens"), [*((name, False) for name in NEXT_TOKEN), ("flattened", True)])
def test_a_causal_models_terms_count_the_positions_that_its_loss_counts(loss, flattens):
    def step_with(extra):
        ids, mask, labels = padded(extra)
        labels[:, :2] = -100  # a prompt
        return lambda net: NEXT_TOKEN[loss](net(ids, mask)[0].view(4, -1, WORDS), labels)

    net = seeded(0, Transformer, flattens=flattens)
    distiller, found = assert_independent_of_padding(net, step_with)
    assert [(term.student.path, type(term.loss)) for term in distiller.terms] == [
        ("head", KLDivergence),
        ("norm", RelativeMSE),
    ]
    ids, mask, _ = padded(0)
    ours, theirs = (each(ids, mask)[0].view(4, 7, -1)[:, 1:-1][mask[:, 2:]] for each in (distiller.student, net))
    assert found["distill_head"] == pytest.approx(distiller.terms[0].weight * kl(ours, theirs), rel=1e-4)
    taught, _ = terms_after_a_change(net, step_with(3), teacher=seeded(1, Transformer, flattens=flattens))
    assert taught.terms[0].weight == pytest.approx(1)


class Pooled(Transformer):
    def forward(self, ids, mask):
        return self.head((self.features(ids, mask, []) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def test_a_classifiers_tokens_count_where_they_are_real():
    def step_with(extra):
        ids, mask, _ = padded(extra)
        return lambda net: F.cross_entropy(net(ids, mask), IDS[:, 0])

    net = seeded(0, Pooled, is_causal=False)
    distiller, found = assert_independent_of_padding(net, step_with)
    ids, mask, _ = padded(0)
    ours, theirs = (each.features(ids, mask, [])[mask] for each in (distiller.student, net))
    share = ((ours - theirs).square().sum(1) / (ours.square() + theirs.square()).sum(1)).mean().item()
    assert found["distill_norm"] == pytest.approx(distiller.terms[1].weight * share, rel=1e-4)
    assert distiller.terms[0].loss.tau == 4


FRAMES = torch.randn(4, 5, 7, generator=torch.Generator().manual_seed(0))


def speech_model():
    return seeded(0, lambda: nn.Sequential(nn.Conv1d(5, 8, 1), nn.Tanh(), nn.Conv1d(8, 6, 1)))


def test_ctc_logits_are_compared_as_probabilities_over_the_real_frames():
    def step_with(extra):
        frames, targets = torch.cat([FRAMES, torch.randn(4, 5, extra)], 2), torch.tensor([[1, 2]] * 4)
        return lambda net: F.ctc_loss(
            net(frames).permute(2, 0, 1).log_softmax(2), targets, LENGTHS, torch.full((4,), 2)
        )

    assert_independent_of_padding(speech_model(), step_with)
    teacher = seeded(1, nn.Conv1d, 5, 6, 1)
    distiller, found = terms_after_a_change(speech_model(), step_with(4), teacher=teacher)
    ours, theirs = (each(FRAMES).mT[padded(0)[1]] for each in (distiller.student, teacher))
    frames_a_label = LENGTHS.sum().item() / 8  # the loss is a mean over the labels
    assert found["distill_2"] == pytest.approx(frames_a_label * kl(ours, theirs), rel=1e-3)


def test_a_regression_counts_the_frames_that_its_loss_counts():
    def step_with(extra):
        frames, mask = torch.cat([FRAMES, torch.randn(4, 5, extra)], 2), padded(extra)[1]
        return lambda net: (net(frames).mT[mask] - 1).square().mean()

    assert_independent_of_padding(speech_model(), step_with)


class PaddedImages(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.Tanh()), nn.Linear(8, 3)
        self.attend = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, images, is_padding):
        tokens, ignored = self.backbone(images).flatten(2).mT, is_padding[:, ::2, ::2].flatten(1)
        return self.head(self.attend(torch.ones(len(images), 1, 8), tokens, tokens, ignored)[0][:, 0])


def test_the_padding_of_images_does_not_count():
    images = torch.randn(4, 3, 6, 6)

    def step_with(extra):
        sides = (0, 2 * extra, 0, 2 * extra)
        is_padding = F.pad(torch.zeros(4, 6, 6, dtype=torch.bool), sides, value=True)
        return lambda net: F.cross_entropy(net(F.pad(images, sides), is_padding), LENGTHS % 3)

    assert_independent_of_padding(PaddedImages(), step_with)


def next_token(net):
    ids, mask, labels = seeded(0, padded, 3)
    return NEXT_TOKEN["flattened"](net(ids, mask)[0], labels)


def test_printed_code_skips_padding_too():
    net, pasted = Transformer(), {}
    distiller, expected = terms_after_a_change(net, next_token)
    exec(str(distiller.terms), pasted)
    assert terms_after_a_change(net, next_token, terms=pasted["terms"])[1] == expected
    with Distiller(net, state=distiller.state_dict()) as resumed:
        with resumed.watch():
            next_token(net)
        with pytest.raises(PrunekitError, match=r"losses\(loss\)"):
            resumed.losses()


def test_a_term_that_the_tasks_gradient_cannot_be_asked_for_says_that_it_counts_padding():
    class Checkpointed(Transformer):
        def features(self, ids, mask, cache):
            return self.norm(checkpoint(self.blocks[0], self.embed(ids), mask, [], use_reentrant=True))

    net, terms = Checkpointed(), [Term(path, path, FeatureMSE(), skip_padding=True) for path in ("embed", "norm")]
    with pytest.warns(PrunekitWarning, match="'distill_embed' counts padding"):
        distiller, found = terms_after_a_change(net, next_token, terms=terms)
    ids, mask, _ = seeded(0, padded, 3)
    ours, theirs = (each.features(ids, mask, [])[:, :-1][mask[:, 1:]] for each in (distiller.student, net))
    assert found["distill_norm"] == pytest.approx(F.mse_loss(ours, theirs).item())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::prunekit.PrunekitWarning")
def test_padding_is_skipped_where_the_loss_is_compiled_for_any_length():
    class WithLoss(Transformer):
        def forward(self, ids, mask, labels):
            return F.cross_entropy(super().forward(ids, mask)[0].mT, labels)

    def terms(wrap):
        student, found = wrap(net := seeded(0, WithLoss)), []
        with Distiller(student) as distiller:
            for extra in range(3):
                with distiller.watch():
                    loss = student(*padded(extra))
                found += distiller.losses(loss).values()
                sum(found[-2:], loss).backward()
                net.norm.bias.data += 0.1
        return found

    compiled = terms(lambda net: torch.compile(net, backend="aot_eager", dynamic=True))
    torch.testing.assert_close(compiled, terms(lambda net: net))


def test_the_search_for_padding_leaves_fishers_scores_alone():
    def kept(**options):
        net = seeded(
            0, lambda: nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))
        )
        pruner = GroupFisherPruner(net, FRAMES.mT, keep=0.5, interval=1, end_step=2, round_to=1)
        with pruner, Distiller(net, [Term("3", "3", FeatureMSE(), weight=0, **options)]) as distiller:
            while not pruner.done:
                with distiller.watch():
                    loss = net(FRAMES.mT).square().mean()
                sum(distiller.losses(loss).values(), loss).backward()
                if cut := pruner.step():
                    distiller.follow(cut)
        return [parameter.tolist() for parameter in net.parameters()]

    assert kept(skip_padding=True) == kept()


class PaddedSteps(Plain):
    def __init__(self):
        super().__init__()
        self.net = Transformer()

    def training_step(self, batch, batch_idx):
        ids, mask, labels = padded(batch_idx) if batch_idx else (IDS, IDS > 0, IDS)
        return F.cross_entropy(self.net(ids, mask)[0].mT, labels)


@pytest.mark.parametrize("name", ["auto", "fisher"])
def test_padding_that_comes_and_goes_is_distilled_beside_a_pruner(name):
    options = {"keep": 0.7, "round_to": 1, "ignore_outputs": ["1"], "start_step": 0}
    pruner = AutoPruningCallback(**options) if name == "auto" else GroupFisherPruningCallback(interval=2, **options)
    logged = fit(PaddedSteps(), pruner, callback := DistillationCallback()).callback_metrics
    assert pruner.done
    assert all(term.skip_padding for term in callback.terms)
    assert min(logged["distill_net.head"], logged["distill_net.norm"]) > 0


def language_model(family, **sizes):
    library = pytest.importorskip("transformers")
    config = library.AutoConfig.for_model(family, vocab_size=WORDS, bos_token_id=1, eos_token_id=2, **sizes)
    kind = library.AutoModelForSeq2SeqLM if config.is_encoder_decoder else library.AutoModelForCausalLM
    return seeded(0, kind.from_config, config).eval()


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {
    "gpt2": SIZES,
    "llama": {**SIZES, "intermediate_size": 16, "num_key_value_heads": 2},
    "qwen2": {**SIZES, "intermediate_size": 16, "num_key_value_heads": 2},
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}


@pytest.mark.integrations
@pytest.mark.parametrize("family", DECODERS)
def test_a_language_model_of_transformers_has_the_same_terms_with_any_padding_and_with_its_cache(family):
    def step_with(extra, use_cache=True):
        ids, mask, labels = padded(extra)
        return lambda net: net(input_ids=ids, attention_mask=mask.long(), labels=labels, use_cache=use_cache).loss

    net = language_model(family, **DECODERS[family])
    distiller, found = assert_independent_of_padding(net, step_with)
    assert isinstance(distiller.terms[0].loss, KLDivergence)
    uncached, same = terms_after_a_change(net, step_with(0, use_cache=False))
    assert str(uncached.terms) == str(distiller.terms)
    assert same == pytest.approx(found)


@pytest.mark.integrations
def test_bert_has_the_same_terms_with_any_padding():
    def step_with(extra):
        ids, mask, _ = padded(extra)
        return lambda net: net(ids, mask.long(), labels=LENGTHS % 2).loss

    library = pytest.importorskip("transformers")
    config = library.BertConfig(vocab_size=WORDS, intermediate_size=16, **SIZES)
    assert_independent_of_padding(library.BertForSequenceClassification(config).eval(), step_with)


@pytest.mark.integrations
def test_wav2vec2_is_distilled_over_its_real_frames():
    library = pytest.importorskip("transformers")
    front = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "feat_extract_norm": "layer"}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = library.Wav2Vec2Config(vocab_size=WORDS, intermediate_size=16, **SIZES, **front, **positions)
    audio = torch.randn(4, 112)

    def step_with(extra):
        mask = padded(extra)[1].repeat_interleave(16, 1).long()
        return lambda net: net(F.pad(audio, (0, 16 * extra)), mask, labels=IDS[:, :2]).loss

    distiller, _ = assert_independent_of_padding(library.Wav2Vec2ForCTC(config).eval(), step_with)
    assert isinstance(distiller.terms[0].loss, KLDivergence)
    assert math.isfinite(distiller.terms[0].weight)
