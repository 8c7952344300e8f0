"""`nn.MultiheadAttention` with heads that need not add up to its embedding.

torch's own code asserts that they do, and runs as one op in which no layer can be seen. The same computation is
written out here from `linear` and attention ops, both for pruned modules to run and for the tracer to follow.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from prunekit.utils.torch_compat import allow_fused_attention


class Projections(NamedTuple):
    """A module's tensors. It has either `packed`, or `query`, `key` and `value`."""

    packed: Tensor | None
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    bias: Tensor | None
    extra_key: Tensor | None
    extra_value: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None


class Options(NamedTuple):
    heads: int
    batch_first: bool
    add_zero_attn: bool
    dropout: float
    need_weights: bool
    average_weights: bool
    is_causal: bool


class PrunedMultiheadAttention(nn.MultiheadAttention):
    """The class that a pruned `nn.MultiheadAttention` takes on. Its keys, its call and its `head_dim` are the same."""

    def _reset_parameters(self) -> None:
        allow_fused_attention(self, self.in_proj_weight is not None)  # torch reads that flag to find the weights
        super()._reset_parameters()
        allow_fused_attention(self, False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        tensors = Projections(
            self.in_proj_weight,
            self.q_proj_weight,
            self.k_proj_weight,
            self.v_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.out_proj.weight,
            self.out_proj.bias,
        )
        dropout = self.dropout if self.training else 0.0
        options = Options(
            self.num_heads, self.batch_first, self.add_zero_attn, dropout, need_weights, average_attn_weights, is_causal
        )
        if query.is_nested:
            return _attend_nested(query, tensors, options)
        return attend(query, key, value, key_padding_mask, attn_mask, tensors, options)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    tensors: Projections,
    options: Options,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` returns. Its layers always see the batch on their first axis."""
    is_batched = query.dim() == 3
    q, k, v = _project(query, key, value, tensors, options.batch_first)
    is_causal = options.is_causal and padding_mask is None and not options.need_weights
    if options.is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint: give the causal attn_mask too.")
    mask = None if is_causal else _merged_masks(padding_mask, attn_mask, q, options.heads)
    tokens, extra_key, extra_value = k.shape[1], tensors.extra_key, tensors.extra_value
    if extra_key is not None and extra_value is not None:
        k = torch.cat([k, extra_key.expand(k.shape[0], -1, -1)], 1)
        v = torch.cat([v, extra_value.expand(v.shape[0], -1, -1)], 1)
    if options.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and (extra_key is not None or options.add_zero_attn):
        mask = F.pad(mask, (0, k.shape[1] - tokens))
    q, k, v = [x.unflatten(2, (options.heads, -1)).transpose(1, 2) for x in (q, k, v)]
    weights: Tensor | None = None
    if options.need_weights:
        scores = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
        by_head = F.dropout((scores if mask is None else scores + mask).softmax(3), options.dropout)
        mixed = by_head @ v
        by_head = mean_over_heads(by_head) if options.average_weights else by_head
        weights = by_head if is_batched else by_head[0]
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, options.dropout, is_causal)
    output = F.linear(mixed.transpose(1, 2).flatten(2), tensors.out_weight, tensors.out_bias)
    if not is_batched:
        return output[0], weights
    return output if options.batch_first else output.transpose(0, 1).contiguous(), weights


def mean_over_heads(weights: Tensor) -> Tensor:
    """One op to the tracer, since most callers drop this mean and an ordinary one would freeze their heads."""
    if has_torch_function_unary(weights):
        return handle_torch_function(mean_over_heads, (weights,), weights)
    return weights.mean(1)


def _samples_first(x: Tensor, batch_first: bool) -> Tensor:
    if x.dim() == 2:
        return x[None]
    return x if batch_first else x.transpose(0, 1)


def _project(query: Tensor, key: Tensor, value: Tensor, tensors: Projections, batch_first: bool) -> list[Tensor]:
    packed, bias = tensors.packed, tensors.bias
    if packed is None:
        for_query, for_key, for_value = tensors.query, tensors.key, tensors.value
        assert for_query is not None
        assert for_key is not None
        assert for_value is not None
        weights = [for_query, for_key, for_value]
    elif query is key and key is value:
        return list(F.linear(_samples_first(query, batch_first), packed, bias).chunk(3, -1))
    else:
        weights = list(packed.chunk(3))
    inputs = [_samples_first(x, batch_first) for x in (query, key, value)]
    return [F.linear(inputs[i], weights[i], None if bias is None else bias.chunk(3)[i]) for i in range(3)]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))


def _merged_masks(padding_mask: Tensor | None, attn_mask: Tensor | None, q: Tensor, heads: int) -> Tensor | None:
    """One mask to add to scores of shape (batch, heads, queries, keys)."""
    mask: Tensor | None = None
    if attn_mask is not None:
        mask = _additive(attn_mask, q)
        mask = mask.unflatten(0, (q.shape[0], heads)) if mask.dim() == 3 else mask
    if padding_mask is not None:
        padding = _additive(padding_mask, q).reshape(q.shape[0], 1, 1, -1)
        mask = padding if mask is None else mask + padding
    return mask


@torch.jit.unused
def _attend_nested(x: Tensor, tensors: Projections, options: Options) -> tuple[Tensor, Tensor | None]:
    """In inference, `nn.TransformerEncoder` turns a padded batch into a nested tensor for its self-attention."""
    lengths = [len(sample) for sample in x.unbind()]
    padded = x.to_padded_tensor(0.0)
    is_padding = torch.arange(padded.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]
    output, weights = attend(padded, padded, padded, is_padding, None, tensors, options)
    return torch.nested.as_nested_tensor([rows[:n] for rows, n in zip(output, lengths, strict=True)]), weights


def fit_to_tensors(attention: Any, *, is_dense: bool) -> None:
    """Give an `nn.MultiheadAttention` the attributes and the class that its tensors now need."""
    if (packed := attention.in_proj_weight) is not None:
        channels, widths = len(packed) // 3, [packed.shape[1]] * 3
    else:
        weights = attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight
        channels, widths = len(weights[0]), [weight.shape[1] for weight in weights]
    attention.embed_dim, attention.kdim, attention.vdim = widths
    attention.num_heads = channels // attention.head_dim
    if type(attention) in (nn.MultiheadAttention, PrunedMultiheadAttention):  # a user's subclass keeps its class
        attention.__class__ = nn.MultiheadAttention if is_dense else PrunedMultiheadAttention
        allow_fused_attention(attention, is_dense and packed is not None)
