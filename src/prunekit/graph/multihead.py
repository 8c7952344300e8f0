"""Seeing the layers inside `nn.MultiheadAttention`, which reaches a TorchFunctionMode as a single op."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch.nn.functional as F

from prunekit.surgery.multihead import Options, Projections, attend

Handler = TypeVar("Handler", bound=Callable[..., Any])

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def written_out(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], *, with_dropout: bool = True
) -> Callable[[], Any] | None:
    """A call of torch's multi-head attention as the ops that a pruned module runs. None for any other call."""
    if function is not F.multi_head_attention_forward:
        return None
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    width, is_packed = given.query.shape[-1], not given.use_separate_proj_weight
    channels = len(given.in_proj_weight) // 3 if is_packed else len(given.q_proj_weight)
    if not width == channels == given.embed_dim_to_check or given.static_k is not None or given.static_v is not None:
        return None  # what torch refuses must fail in the rehearsal too
    tensors = Projections(
        given.in_proj_weight if is_packed else None,
        given.q_proj_weight,
        given.k_proj_weight,
        given.v_proj_weight,
        given.in_proj_bias,
        given.bias_k,
        given.bias_v,
        given.out_proj_weight,
        given.out_proj_bias,
    )
    options = Options(
        heads=given.num_heads,
        batch_first=False,
        add_zero_attn=given.add_zero_attn,
        dropout=given.dropout_p if given.training and with_dropout else 0.0,
        need_weights=given.need_weights,
        average_weights=given.average_attn_weights,
        is_causal=given.is_causal,
    )
    masks = given.key_padding_mask, given.attn_mask
    return functools.partial(attend, given.query, given.key, given.value, *masks, tensors, options)


def sees_into_attention(handler: Handler) -> Handler:
    """Decorates a mode's `run_op`, so that it gets the ops within multi-head attention one by one."""

    @functools.wraps(handler)
    def handle(mode: Any, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if call := written_out(function, args, kwargs):
            with mode:
                return call()
        return handler(mode, function, name, args, kwargs)

    return cast(Handler, handle)
