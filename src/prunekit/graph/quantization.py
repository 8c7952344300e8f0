"""Refusing a model that is quantised, or prepared for it."""

from collections.abc import Collection

from torch import nn

from prunekit.errors import UnsupportedError

# By name, since torch.ao, torchao and their forks each define them, and none need be installed.
_QUANTIZERS = {"FakeQuantizeBase", "FakeQuantizerBase", "ObserverBase"}
_QUANTIZED_LAYERS = {"WeightedQuantizedModule"}


def check_not_quantized(model: nn.Module, excluded: Collection[str] = ()) -> None:
    """Raise unless every quantised part is excluded, or is frozen beside a network that learns, as a teacher is."""
    for path, module in model.named_modules():
        bases = {base.__name__ for base in type(module).__mro__}
        if path in excluded or bases.isdisjoint(_QUANTIZERS | _QUANTIZED_LAYERS):
            continue
        is_prepared = not bases.isdisjoint(_QUANTIZERS)
        owner = model.get_submodule(path.rpartition(".")[0]) if is_prepared else module
        if _learns(owner) or not _learns(model):
            raise UnsupportedError(
                f"The model is {'prepared for quantisation' if is_prepared else 'quantised'} ('{path}' is a "
                f"{type(module).__name__}), and its quantisation ranges cannot follow a cut. Prune first, then "
                "quantise the pruned model or prepare it for quantisation-aware training."
            )


def _learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
