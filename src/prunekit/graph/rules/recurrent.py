"""What is left of a recurrent layer once it is unrolled into linear maps: its state, and packed sequences."""

from prunekit.graph.op import Op, rule
from prunekit.graph.recurrent import FLATTEN


@rule("as_wide_as_first_state")
def state(op: Op) -> None:
    op.tie(*(op.axes(tensor)[-1] for tensor in op.inputs))


@rule(FLATTEN)
def flatten_parameters(op: Op) -> None:
    """The weights only move in memory."""


@rule("before_projection")
def projected_cells(op: Op) -> None:
    op.freeze(op.axes(op.input)[-1], because="is the cells of an LSTM with proj_size, which must outnumber its outputs")


@rule("pack_padded_sequence", "pad_packed_sequence")
def pack(op: Op) -> None:
    """Time and batch become one axis, or the reverse."""
    before, after = (2, 1) if op.name == "pack_padded_sequence" else (1, 2)
    features = op.carry(*range(before, op.input.ndim), because="is the time or the batch of a packed sequence")[before:]
    op.label([None] * after + features, op.output)
