"""Which positions of a batch are real and which are padding, by what the model and the loss do with them.

A position is padding if no query may attend to it, if a mask made of the inputs blanks it, if a packed sequence
leaves it out, or if it follows the last one that the loss counts. Each stream has its own: an encoder's and a
decoder's differ.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunekit.graph.samples import take_samples
from prunekit.graph.tape import Node, Source, Value, Visitor, record
from prunekit.program import Program
from prunekit.utils.failures import suppress_model_errors

_SHUT_OUT = -1e3  # a score below it has no weight in a softmax; a shifted window's -100 marks no padding
_ATTENTION, _PACKING = "scaled_dot_product_attention", "pack_padded_sequence"
_BLANKS = ("mul", "imul", "rmul", "masked_fill", "where")


@dataclass
class RealPositions:
    """The positions in some samples that are no padding.

    Attributes:
        masks: For each stream that has padding, in the order of their start: (sample, *positions), True where real.
    """

    masks: dict[Source, Tensor] = field(default_factory=dict)

    def at(self, stream: Source | None, grid: Sequence[int], *, is_map: bool = False) -> Tensor | None:
        """A mask as (sample, position) for a tensor with this `grid` of positions; None if all are real.

        Without a `stream`, it is the last that fits. A convolution's map may have another resolution than the mask.
        """
        fitting = [mask for own, mask in self.masks.items() if stream in (None, own)]
        for mask in reversed(fitting):
            if mask[0].numel() == math.prod(grid):
                return mask.flatten(1)
            if is_map and mask.ndim == len(grid) + 1 and math.prod(grid) > 1:
                return F.interpolate(mask[:, None].float(), tuple(grid)).flatten(1).bool()
        return None

    @classmethod
    def joined(cls, parts: Sequence[tuple["RealPositions", Sequence[int]]], device: torch.device) -> "RealPositions":
        """These rows of each, which are of batches of one shape."""
        grids = {stream: mask.shape[1:] for part, _ in parts for stream, mask in part.masks.items()}
        masks = {}
        for stream, grid in sorted(grids.items()):
            whole = torch.ones(grid, dtype=torch.bool, device="cpu")
            rows = [part.masks[stream][row] if stream in part.masks else whole for part, own in parts for row in own]
            if len({row.shape for row in rows}) == 1:
                masks[stream] = torch.stack(rows).to(device)
        return cls(masks)


class PaddingFinder:
    """Finds the real positions of batches, on a copy of the model in eval mode.

    One sample's whole pass shows where masks are first applied. The batches then run only so far.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._first_looks: dict[Hashable, _MaskUses] = {}

    def find(self, program: Program, samples: int, *, can_slice: bool) -> RealPositions:
        tensors = program.tensors()
        if all(tensor.is_floating_point() and tensor.ndim > 3 for tensor in tensors):  # images alone have no mask
            return RealPositions()
        kind = len(tensors), *(step.target for step in program.steps)
        if kind not in self._first_looks:
            one = (take_samples(program, samples, [0]), 1) if can_slice else (program, samples)
            self._first_looks[kind] = self._look(*one, math.inf)
        first = self._first_looks[kind]
        masks = self._look(program, samples, first.count).masks if first.count else {}
        if first.last_stream not in masks and (real := _up_to_last_counted(program.counted, samples)) is not None:
            masks[first.last_stream] = real
        return RealPositions(masks)

    def _look(self, program: Program, samples: int, most_uses: float) -> "_MaskUses":
        uses = _MaskUses(samples)
        with suppress_model_errors():  # a step may need what only the training path returns
            record(self.model, program, uses, lambda _: uses.count >= most_uses)
        return uses


class _MaskUses(Visitor):
    """Reads the masks off the ops that apply them. A stream's first attention has the last word on it.

    Attributes:
        count: How many such ops there have been, whether or not this batch has padding.
    """

    def __init__(self, samples: int) -> None:
        self.samples, self.count, self.last_stream = samples, 0, Source()
        self.masks: dict[Source, Tensor] = {}
        self._grids: dict[Source, dict[int, torch.Size]] = defaultdict(dict)  # of its layers, by their sizes
        self._attended: set[Source] = set()
        self._unsorted: Tensor | None = None

    def wants(self, node: Node) -> Sequence[Value]:
        is_of_interest = node.layer is not None or node.op in (_ATTENTION, _PACKING, "softmax", "embedding", "sort")
        return node.inputs if is_of_interest or node.op in _BLANKS else ()

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> None:
        args, kwargs = node.filled(tensors)
        stream = node.source
        if node.layer is not None or node.op == "embedding":
            self._note_grid(node)
        elif node.op == "sort" and stream.is_raw:
            self._unsorted = args[0]
        elif node.op == _ATTENTION and len(args) > 1:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            is_open = None if mask is None else mask if mask.dtype == torch.bool else mask > _SHUT_OUT
            self._attend(node.inputs[1].source, is_open, args[0].shape[:-2], args[1].shape[-2])
        elif node.op == "softmax" and stream not in self._attended and args[0].ndim > 1:
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            scores = args[0].movedim(-1 if axis is None else axis, -1).unsqueeze(-2)
            self._attend(stream, scores > _SHUT_OUT, scores.shape[:-2], scores.shape[-1])
        elif node.op == _PACKING and stream not in self._attended:
            self._pack(stream, args[0].shape[1 if args[2] else 0], args[1])
        elif node.op in _BLANKS and stream not in self._attended:
            self._blank(node, tensors)

    def _note_grid(self, node: Node) -> None:
        if node.layer is None:
            grid = torch.Size([node.inputs[0].shape.numel() // self.samples])
        elif "conv" in node.op:
            grid = node.outputs[0].shape[2:]
        else:
            grid = torch.Size([node.outputs[0].shape[:-1].numel() // self.samples])
        if grid.numel() > 1:
            self._grids[node.source].setdefault(grid.numel(), grid)
        self.last_stream = max(self.last_stream, node.source)

    def _keep(self, stream: Source, real: Tensor) -> None:
        if real.any() and not real.all():
            self.masks[stream] = real.reshape(self.samples, *self._grids[stream][real.shape[1]]).cpu()

    def _attend(self, stream: Source, is_open: Tensor | None, leading: torch.Size, keys: int) -> None:
        """`is_open` broadcasts to (*leading, query, key)."""
        if stream in self._attended or keys not in self._grids[stream] or leading.numel() % self.samples:
            return
        self._attended.add(stream)
        self.count += 1
        if is_open is not None:
            by_key = torch.atleast_2d(is_open).any(-2).expand(*leading, keys)
            self._keep(stream, by_key.reshape(self.samples, -1, keys).any(1))

    def _pack(self, stream: Source, size: int, lengths: Tensor) -> None:
        self.count += 1
        unsorted = self._unsorted
        if unsorted is not None and torch.equal(unsorted.sort(descending=True).values.to(lengths), lengths):
            lengths = unsorted
        if len(lengths) == self.samples and size in self._grids[stream]:
            self._keep(stream, torch.arange(size, device=lengths.device) < lengths[:, None])

    def _blank(self, node: Node, tensors: Mapping[Value, Tensor]) -> None:
        """A product with a mask, or a fill by one, on a batch of sequences."""
        raw = [value for value in node.inputs if value.source.is_raw]
        own = [value for value in node.inputs if value.source.rank > 0]
        if len(raw) != 1 or len(own) != 1 or len(shape := own[0].shape) != 3 or shape[0] != self.samples:
            return
        self.count += 1
        is_inverted = node.op == "masked_fill" or (node.op == "where" and node.arguments[0][-1] is own[0])
        stays = torch.broadcast_tensors((tensors[raw[0]] != 0) ^ is_inverted, tensors[own[0]])[0]
        for channels in (2, 1):
            real = stays.any(channels)
            is_by_position = real.ndim == 2 and torch.equal(real, stays.all(channels))
            if is_by_position and real.shape[1] in self._grids[node.source] and _are_runs(real):
                self._keep(node.source, real)


def _are_runs(real: Tensor) -> bool:
    """Whether each sample has one unbroken stretch. Scattered or single positions are picked, not padded."""
    starts = real[:, 0].int() + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return bool((starts <= 1).all() and real.sum(1).max() > 1)


def _up_to_last_counted(counted: Tensor | None, samples: int) -> Tensor | None:
    """A prompt is real, though the loss does not count it."""
    if counted is None or counted.numel() % samples:
        return None
    is_time_first = counted.ndim == 2 and counted.shape[0] != samples == counted.shape[1]
    counted = (counted.T if is_time_first else counted).reshape(samples, -1).cpu()
    real = counted.flip(1).cummax(1).values.flip(1)
    return real if _are_runs(counted) and not real.all() else None
