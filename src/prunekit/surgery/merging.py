"""Merging the tokens that are most alike, as a function of a tensor. `edits.py` puts it ahead of a block."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

MERGE_PARTS = 64  # a merge's rate is a whole number of parts in so many

_TINY = 1e-4


def merged_count(tokens: int, parts: int) -> int:
    """How many of these tokens, which are not special, a merge removes."""
    return tokens * parts // MERGE_PARTS


def merge_tokens(x: Tensor, special: int, parts: int) -> Tensor:
    """Average the closest pairs among the tokens of `x` (samples, tokens, channels), but for the `special` first.

    Each token at an even position is matched with one at an odd position (Bolya et al., ICLR 2023). Two things make up
    for leaving attention as it is. They are matched by distance, not by angle, so the tokens that stand out stay. And
    an average is put as far from the mean token as its members were.
    """
    if has_torch_function((x,)):  # one op to the tracer, which has a rule for it
        return handle_torch_function(merge_tokens, (x,), x, special, parts)
    if isinstance(x.shape[1], int) and x.shape[1] - special < 2:  # a small image; an exporter's sizes are no ints
        return x
    mean = x[:, special:].mean(1, keepdim=True)
    tokens = x[:, special:] - mean
    lengths = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True)
    merging, into, staying = _pairs(tokens.detach(), lengths.detach(), merged_count(tokens.shape[1], parts))
    # Each with its length and a count, so that one sum serves all three.
    tokens = torch.cat([tokens, lengths, torch.ones_like(lengths)], -1)
    even, odd, width = tokens[:, ::2], tokens[:, 1::2], x.shape[-1]
    sums = odd.scatter_add(1, into.expand(-1, -1, width + 2), even.gather(1, merging.expand(-1, -1, width + 2)))
    sums, lengths, counts = sums.split([width, 1, 1], -1)
    merged = F.normalize(sums, dim=-1, eps=_TINY) * (lengths / counts)
    tokens = torch.cat([even.gather(1, staying.expand(-1, -1, width)), merged], 1) + mean
    return torch.cat([x[:, :special], tokens.to(x.dtype)], 1)


def _pairs(tokens: Tensor, lengths: Tensor, gone: int) -> tuple[Tensor, Tensor, Tensor]:
    """Among the even tokens, those that merge; their partners among the odd ones; and the even ones that stay."""
    unit = lengths.mean(1, keepdim=True).clamp(min=_TINY)  # in which the squares fit half precision
    tokens, halves = tokens / unit, (lengths / unit).square() / 2
    products = tokens[:, ::2] @ tokens[:, 1::2].transpose(1, 2)
    nearness, partner = (products - halves[:, 1::2].transpose(1, 2)).max(-1, keepdim=True)
    order = (nearness - halves[:, ::2]).argsort(dim=1, descending=True)
    return order[:, :gone], partner.gather(1, order[:, :gone]), order[:, gone:]
