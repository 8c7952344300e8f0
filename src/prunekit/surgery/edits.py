"""The cuts that change more than widths: removed modules, merged tokens and a lower resolution.

Each is a small buffer of zeros on the module that it concerns, whose shape holds its numbers. So it shows in the
state_dict, no cast or average can alter it, and weights that were saved with it load into no model without it.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from prunekit.errors import CheckpointError
from prunekit.surgery.merging import MERGE_PARTS, merge_tokens
from prunekit.surgery.optimizers import drop_parameters
from prunekit.surgery.origins import has_dense_shapes
from prunekit.surgery.parent_attributes import key_of
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.libraries import library_function
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.torch_compat import forward_hooks, outdate_compiled_graphs, own_buffers, own_children, put_tensor

Edits = dict[str, list[int]]
"""The two numbers of each edit, by its buffer's state_dict key."""

SideWork = Callable[..., tuple[Any, ...]]
"""Takes a stand-in's result and its arguments, and gives the items that follow that result in a tuple."""

REMOVED = "prunekit_removed"  # PASSES or ZEROS; and 1 more than the length of the tuple that it returned, if it did
MERGED = "prunekit_merged"  # 1 more than the leading tokens that stay; and how many in MERGE_PARTS of the others go
RESIZED = "prunekit_resized"  # the numerator and the denominator of the scale
PASSES, ZEROS = 1, 2

_ORIGINAL = "_prunekit_original"


def is_edit(key: str) -> bool:
    return key.rpartition(".")[2] in (REMOVED, MERGED, RESIZED)


def edits_in(state: Mapping[str, Any]) -> Edits:
    """The edits that these weights were saved with."""
    return {key: list(value.shape) for key, value in state.items() if is_edit(key) and isinstance(value, Tensor)}


def edits_of(model: nn.Module) -> Edits:
    return edits_in({key: slot.tensor for key, slot in named_tensors(model).items()})


def possible_edits(model: nn.Module, like: Iterable[str]) -> list[str]:
    """The keys that edits of these kinds could have in the model."""
    kinds = {key.rpartition(".")[2] for key in like}
    return [key_of(path, kind) for path, _ in model.named_modules(remove_duplicate=False) for kind in kinds]


def removed_paths(edits: Iterable[str]) -> tuple[str, ...]:
    """The prefixes, such as "blocks.3.mlp.", of all that these edits remove."""
    return tuple(key.removesuffix(REMOVED) for key in edits if key.endswith(REMOVED))


def merges_tokens(model: nn.Module) -> bool:
    return any(key.endswith(MERGED) for key in edits_of(model))


def check_edits(model: nn.Module, edits: Edits, source: str) -> None:
    """Raise unless `set_edits` can make them."""
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    hidden = removed_paths(edits_of(model))
    for key, numbers in edits.items():
        path, _, kind = key.rpartition(".")
        limit = {REMOVED: ZEROS, MERGED: math.inf, RESIZED: numbers[-1] if numbers else 0}.get(kind, 0)
        is_whole = len(numbers) == 2 and all(type(number) is int and 0 < number <= 4096 for number in numbers)
        if not is_whole or numbers[0] > limit or (kind == MERGED and 2 * numbers[1] > MERGE_PARTS):
            raise CheckpointError(f"{source} is damaged: '{key}' cannot be {numbers}. Save it again.")
        if (path not in paths and not key.startswith(hidden)) or (kind == REMOVED and not path):
            raise CheckpointError(
                f"{source} belongs to another architecture: it has cut '{path}', which this model does not have. "
                "Build the model that was saved."
            )


def set_edits(model: nn.Module, edits: Edits, optimizers: Iterable[Optimizer] = ()) -> None:
    """Make these the model's only edits. A module that comes back has the widths that it left with, and no values."""
    today, before = edits_of(model), set(model.parameters())
    # Again and again, since a module that comes back may bring the edits that it had.
    while unwanted := [key for key, numbers in edits_of(model).items() if numbers != edits.get(key)]:
        for key in unwanted:
            _undo(model, key)
    made = edits_of(model)
    for key, numbers in edits.items():
        if key not in made:
            _make(model, key, numbers)
    for optimizer in optimizers:
        drop_parameters(optimizer, before - set(model.parameters()))
    changed = [key for key in {*today, *edits} if today.get(key) != edits.get(key)]
    for path, module in model.named_modules():
        if any(key.startswith(key_of(path, "")) for key in changed):
            tell_library(module)


def tell_library(module: nn.Module) -> None:
    """Let the integration of a module's library update its records, after any cut inside that module."""
    if follow := library_function(type(module), "after_resize"):
        follow(module, is_dense=all(map(has_dense_shapes, module.modules())) and not edits_of(module))


@contextmanager
def with_removed_modules(model: nn.Module, optimizers: Callable[[], Iterable[Optimizer]]) -> Iterator[None]:
    """Inside the block they are back, without their values. Afterwards they leave the `optimizers` too."""
    edits = edits_of(model)
    set_edits(model, {key: numbers for key, numbers in edits.items() if not key.endswith(REMOVED)})
    try:
        yield
    finally:
        set_edits(model, edits, optimizers())


@contextmanager
def trying_edits(model: nn.Module, edits: Edits, source: str) -> Iterator[None]:
    """`set_edits`, undone with every module and value as it was if the block raises."""
    if edits == (today := edits_of(model)):
        yield
        return
    check_edits(model, edits, source)
    children = {module: dict(own_children(module)) for module in model.modules()}
    try:
        set_edits(model, edits)
        yield
    except BaseException:
        for module, before in children.items():
            own_children(module).update(before)
        set_edits(model, today)
        raise


def _like(model: nn.Module) -> Tensor:
    return next((each for each in model.parameters() if each.is_floating_point()), torch.zeros(())).detach()


def _make(model: nn.Module, key: str, numbers: list[int]) -> None:
    path, _, kind = key.rpartition(".")
    module = model.get_submodule(path)
    with torch.inference_mode(False):
        marker = _like(model).new_zeros(numbers)
        if kind == REMOVED:
            _replace(model, path, module := _stand_in(module, *numbers))
        else:
            module.register_forward_pre_hook(_HOOKS[kind])
            outdate_compiled_graphs(module)
    module.register_buffer(kind, marker)


def _undo(model: nn.Module, key: str) -> None:
    path, _, kind = key.rpartition(".")
    module = model.get_submodule(path)
    if kind == REMOVED:
        original, like = scratch_copy(vars(module)[_ORIGINAL][0]).train(module.training), _like(model)
        _refill(
            original,
            lambda x: torch.zeros_like(x, device=like.device, dtype=like.dtype if x.is_floating_point() else None),
        )
        _replace(model, path, original.to(like.device))
        return
    del own_buffers(module)[kind]
    hooks = forward_hooks(module)[0]
    del hooks[next(handle for handle, hook in hooks.items() if hook is _HOOKS[kind])]
    outdate_compiled_graphs(module)


def _replace(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    own_children(model.get_submodule(parent))[name] = module
    # torch's fused kernels read a layer's weights without calling its modules.
    for outer_path, outer in model.named_modules():
        if isinstance(outer, nn.TransformerEncoderLayer) and outer_path == parent:
            outer.activation_relu_or_gelu = 0
        elif isinstance(outer, nn.TransformerEncoder) and (not outer_path or path.startswith(f"{outer_path}.")):
            outer.use_nested_tensor = False


def _refill(module: nn.Module, values: Callable[[Tensor], Tensor]) -> None:
    with torch.inference_mode(False):
        for owner, name, old in named_tensors(module).values():
            new = values(old.detach())
            put_tensor(owner, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


# Depth.


def _stand_in(module: nn.Module, gives: int, length: int) -> nn.Module:
    """A stock module where one serves, so that a pickle needs no prunekit."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    takes_one = len(parameters) == 1 and parameters[0].kind == parameters[0].POSITIONAL_OR_KEYWORD
    stand_in: nn.Module
    if takes_one and length == 1:
        stand_in = nn.Identity() if gives == PASSES else nn.Hardshrink(math.inf)
    else:
        stand_in = Removed(gives == ZEROS, length - 1, side_work_of(module))
    if isinstance(module, nn.MultiheadAttention):  # which torch's transformer layers read before they call it
        vars(stand_in).update(batch_first=module.batch_first, in_proj_bias=None)
    # Without its values, and in a tuple so that it is no child: the dense model's cost is measured by putting it back.
    original = scratch_copy(module, share_parameters=True)
    _refill(original, lambda tensor: tensor.to("meta"))
    vars(stand_in)[_ORIGINAL] = (original,)
    return stand_in.train(module.training)


def side_work_of(module: nn.Module) -> SideWork | None:
    """What the module's library needs its stand-in to do, such as to keep count of the positions in a cache."""
    find = library_function(type(module), "side_work")
    return find(module) if find else None


class Removed(nn.Module):
    """Stands for a module that took several arguments or returned a tuple: it gives its first tensor, or zeros."""

    def __init__(self, gives_zeros: bool, length: int, side_work: SideWork | None = None) -> None:
        super().__init__()
        self.side_work = side_work
        self.gives_zeros, self.padding = gives_zeros, (None,) * (length - 1) if length else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        x = torch.zeros_like(x) if self.gives_zeros else x
        rest = self.side_work(x, *args, **kwargs) if self.side_work else ()
        return x if self.padding is None else (x, *(rest + self.padding)[: len(self.padding)])

    def extra_repr(self) -> str:
        return f"gives_zeros={self.gives_zeros}"


# Tokens and resolution.


def _merge_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    special, parts = getattr(module, MERGED).shape
    return merge_tokens(args[0], special - 1, parts), *args[1:]


def _resize_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    numerator, denominator = getattr(module, RESIZED).shape
    size = [side * numerator // denominator for side in args[0].shape[-2:]]
    return F.interpolate(args[0], size, mode="bicubic"), *args[1:]


_HOOKS = {MERGED: _merge_input, RESIZED: _resize_input}
