"""Tiny models of text, speech and diffusion. But for sizes and token ids, their configurations are the defaults."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, LENGTH = 64, 12
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4, **TOKENS}
GROUPED = SIZES | {"num_attention_heads": 8, "num_key_value_heads": 4}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0, **TOKENS}
WHISPER = {
    **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
    **{f"{part}_attention_heads": 4 for part in ("encoder", "decoder")},
    **{f"{part}_ffn_dim": 96 for part in ("encoder", "decoder")},
    **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": LENGTH, "max_target_positions": 32, **TOKENS},
    **{"decoder_start_token_id": 1, "begin_suppress_tokens": None},
}
WAV2VEC2 = {
    **{"conv_dim": (32, 32), "conv_kernel": (10, 3), "conv_stride": (5, 2), **SIZES},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4},
}


def from_transformers(name, sizes):
    def build(**options):
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**sizes | options))

    return build


class Denoiser(nn.Module):
    """diffusers' U-Net, with the loss that the models of transformers have built in."""

    def __init__(self):
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            block_out_channels=(32, 64),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )

    def forward(self, noisy, steps, labels):
        predicted = self.unet(noisy, steps).sample
        return {"loss": F.mse_loss(predicted, labels), "logits": predicted}


def sentences(samples, padding=3):
    """The first is padded on the left, as for generation."""
    ids = torch.randint(3, WORDS, (samples, LENGTH))
    ids[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def to_classify(samples):
    return sentences(samples) | {"labels": torch.randint(2, (samples,))}


def to_continue(samples, padding=3):
    batch = sentences(samples, padding)
    return batch | {"labels": batch["input_ids"].where(batch["input_ids"] > 0, -100)}


def answers(samples):
    return {"labels": torch.randint(3, WORDS, (samples, 7))}


def to_denoise(samples):
    images, noise = torch.randn(2, samples, 3, 8, 8)
    return {"noisy": images + noise, "steps": torch.randint(1000, (samples,)), "labels": noise}


# By name: how to build it, and a batch of so many samples.
SEQUENCES = {
    "BERT": (from_transformers("BertForSequenceClassification", SIZES), to_classify),
    "GPT-2": (from_transformers("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 3, "n_head": 4, **TOKENS}), to_continue),
    "Llama": (from_transformers("LlamaForCausalLM", GROUPED), to_continue),
    "Qwen2": (from_transformers("Qwen2ForCausalLM", GROUPED), to_continue),
    "T5": (from_transformers("T5ForConditionalGeneration", T5), lambda n: sentences(n) | answers(n)),
    "Whisper": (
        from_transformers("WhisperForConditionalGeneration", WHISPER),
        lambda n: {"input_features": torch.randn(n, 8, 2 * LENGTH)} | answers(n),
    ),
    "wav2vec2": (
        from_transformers("Wav2Vec2ForCTC", WAV2VEC2),
        lambda n: {"input_values": torch.randn(n, 320)} | answers(n),
    ),
    "diffusion U-Net": (Denoiser, to_denoise),
}
