"""What one pruning event removed, for whatever must shrink along with the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from prunekit.utils.nested import Address

KeptAxes = dict[int, list[int]]


@dataclass(frozen=True)
class Cut:
    """All indices refer to the tensors as they were just before this cut."""

    kept: dict[str, KeptAxes]
    """`{state_dict key: {axis: kept indices}}` for the tensors that changed."""

    kept_at: Callable[[str, bool], list[dict[Address, KeptAxes]]]
    """`kept_at(path, input)` has one dict for each call of that module in a training step: every tensor of its output
    (or input) in order, with the axes that shrank, or `{}` if none did.

    A bare tensor output has the address `()`, and `output["0"][1]` has `("0", 1)`. Inputs start with the argument's
    position or keyword: the first is `(0,)`.
    """

    attributes: dict[str, int] = field(default_factory=dict)
    """The new values of the numbers that parents keep about their children, such as "blocks.0.attn.num_heads"."""

    edits: dict[str, list[int]] = field(default_factory=dict)
    """The modules that it removes, the tokens that it merges and the resolution that it sets: see edits.py."""

    def under(self, path: str) -> "Cut":
        """The part of this cut that lies in the submodule at `path`, as a cut of that submodule or of a copy of it."""
        prefix = f"{path}." if path else ""
        return Cut(
            {key.removeprefix(prefix): axes for key, axes in self.kept.items() if key.startswith(prefix)},
            lambda inner, is_input: self.kept_at(prefix + inner if inner else path, is_input),
            {key.removeprefix(prefix): value for key, value in self.attributes.items() if key.startswith(prefix)},
            {key.removeprefix(prefix): value for key, value in self.edits.items() if key.startswith(prefix)},
        )
