"""Running torch's recurrent layers step by step, as the linear maps that they consist of.

Their fused kernels differ from device to device and hide the hidden state. Unrolled, each weight matrix is an ordinary
layer, which is traced, priced, scored and refitted as any other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from prunekit.utils.hooks import wrap_method
from prunekit.utils.ops import OpMode

FLATTEN = "cudnn_rnn_flatten_weight"  # what `flatten_parameters` calls on a GPU

State = tuple[Tensor, ...]  # the hidden state, and an LSTM's cell state
Update = Callable[[Tensor, Tensor, State], State]  # from the gates of the input and of the hidden state


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    write, forget, candidate, read = (of_input + of_hidden).chunk(4, -1)
    cell = write.sigmoid() * candidate.tanh() + forget.sigmoid() * state[1]
    return read.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    (reset, stay, candidate), (hidden_reset, hidden_stay, hidden) = of_input.chunk(3, -1), of_hidden.chunk(3, -1)
    new = (candidate + (reset + hidden_reset).sigmoid() * hidden).tanh()
    return (new + (stay + hidden_stay).sigmoid() * (state[0] - new),)


_UPDATES: dict[str, Update] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, state: ((of_input + of_hidden).tanh(),),
    "rnn_relu": lambda of_input, of_hidden, state: ((of_input + of_hidden).relu(),),
}


@contextmanager
def unrolled(model: nn.Module) -> Iterator[None]:
    """Inside, the model's LSTMs, GRUs, RNNs and their cells run as linear maps, which any torch function mode sees."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.RNNBase | nn.RNNCellBase):
                stack.callback(wrap_method(module, "forward", _run_unrolled, order=-1))
        yield


def _run_unrolled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Unrolling():
        return forward(*args, **kwargs)


class _Unrolling(OpMode):
    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == FLATTEN:  # only the fused kernel needs it, and it would count as a second use of each weight
            return None
        update = _UPDATES.get(name.removesuffix("_cell"))
        if update is None or kwargs:
            return function(*args, **kwargs)
        if name.endswith("_cell"):
            return _cell(update, *args)
        if isinstance(args[3], bool):
            x, first, *options, batch_first = args
            output, *last = _layers(update, x if batch_first else x.transpose(0, 1), None, first, *options)
            return (output if batch_first else output.transpose(0, 1).contiguous(), *last)
        return _layers(update, args[0], args[1].tolist(), *args[2:])


# These two compute nothing. Their rules tell the tracer what the fused kernels need and the unrolled steps do not.


@wrap_torch_function(lambda last, first: (last, first))
def as_wide_as_first_state(last: Tensor, first: Tensor) -> Tensor:
    return last


@wrap_torch_function(lambda cells: (cells,))
def before_projection(cells: Tensor) -> Tensor:
    return cells


def _as_state(state: Tensor | Sequence[Tensor]) -> State:
    return (state,) if isinstance(state, Tensor) else tuple(state)


def _cell(update: Update, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    before = _as_state(state)
    after = update(F.linear(x, w_ih, b_ih), F.linear(before[0], w_hh, b_hh), before)
    as_wide_as_first_state(after[0], before[0])
    return after[0] if isinstance(state, Tensor) else after


def _layers(
    update: Update,
    x: Tensor,
    batch_sizes: list[int] | None,
    first: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`x` is (batch, time, features), or a packed sequence's data. Returns the outputs and the last state."""
    directions = 2 if bidirectional else 1
    each = len(weights) // (depth * directions)
    last = []
    for layer in range(depth):
        x = F.dropout(x, dropout, training) if layer else x
        outputs = []
        for position in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = weights[position * each : (position + 1) * each]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            gates = F.linear(x, w_ih, b_ih)
            steps = gates.unbind(1) if batch_sizes is None else gates.split(batch_sizes)
            order = -1 if position % directions else 1
            state = tuple(part[position] for part in _as_state(first))
            hidden, state = _over_time(update, steps[::order], state, w_hh, b_hh, *projection)
            outputs.append(torch.stack(hidden[::order], 1) if batch_sizes is None else torch.cat(hidden[::order]))
            last.append(state)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(parts) for parts in zip(*last, strict=True))


def _over_time(
    update: Update, steps: Sequence[Tensor], state: State, w_hh: Tensor, b_hh: Any, projection: Any = None
) -> tuple[list[Tensor], State]:
    hidden, first = [], state[0]
    for gates in steps:
        rows = len(gates)
        is_whole = rows == len(state[0])  # in a packed sequence, only the first rows have this step
        before = state if is_whole else tuple(part[:rows] for part in state)
        after = update(gates, F.linear(before[0], w_hh, b_hh), before)
        if projection is not None:
            after = F.linear(before_projection(after[0]), projection), after[1]
        hidden.append(after[0])
        state = (
            after if is_whole else tuple(torch.cat([new, old[rows:]]) for new, old in zip(after, state, strict=True))
        )
    as_wide_as_first_state(state[0], first)
    return hidden, state
