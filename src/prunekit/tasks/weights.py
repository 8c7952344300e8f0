"""Fetching pretrained weights, and putting them into a freshly built network or into its backbone alone."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from prunekit.checkpoint import read_weights
from prunekit.checkpoint.keys import may_be_absent, weights_for
from prunekit.checkpoint.reading import HUB_WEIGHTS
from prunekit.errors import CheckpointError, warn
from prunekit.tasks.networks import NON_BOX_BRANCHES
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.names import listing
from prunekit.utils.torch_compat import with_versions

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".onnx", ".pt2")
State = Mapping[str, Any]
_BACKBONE_ADVICE = "To load a backbone alone from a classifier's weights, pass them as backbone_weights instead."


def torchvision_weights(source: str, architecture: str | None) -> Any:
    """The entry that a name such as `DEFAULT` stands for; None if `source` is no such name."""
    if not re.fullmatch(r"[A-Z][A-Z0-9_]*", source) or Path(source).exists():
        return None
    if architecture not in models.list_models():
        raise CheckpointError(
            f"torchvision has no weights {source!r} for this network. Give a file, or a Hugging Face repository "
            "such as timm/resnet18.a1_in1k."
        )
    choices = models.get_model_weights(architecture).__members__
    if source not in choices:
        raise CheckpointError(
            f"torchvision has no weights {source!r} for {architecture}. It has: {', '.join(choices)}."
        )
    return choices[source]


def fetch(source: str, architecture: str | None) -> Mapping[str, Any]:
    """The `state_dict` that `source` names."""
    if (entry := torchvision_weights(source, architecture)) is not None:
        try:
            # Through the builder, which renames the keys of torchvision's older files.
            return models.get_model(architecture, weights=entry).state_dict()
        except (OSError, RuntimeError) as error:
            raise_machine_failure(error)
            raise CheckpointError(f"Cannot download {entry.url} ({error}). Fetch it, and give its path.") from error
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(_FILE_SUFFIXES)
    return read_weights(_download(source) if is_repository and not Path(source).exists() else source)[0]


def _download(repository: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    failures = []
    for name in HUB_WEIGHTS:
        try:
            return str(hf_hub_download(repository, name))
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"Hugging Face's {repository!r} is gated. Accept its terms on its page, and log in: hf auth login."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{repository!r} is no file here, and no repository on Hugging Face. Check the name, or log in if it "
                "is private."
            ) from error
        except Exception as error:  # The hub's errors share no base with those of its HTTP client.
            if not isinstance(error, OSError):  # a full disk is named below, with the download that did not fit
                raise_machine_failure(error)
            # The hub reports a lost connection as a missing entry too. The cache may still hold the next file.
            if not isinstance(error, errors.EntryNotFoundError) or isinstance(error, errors.LocalEntryNotFoundError):
                failures.append(error)
    if not failures:
        raise CheckpointError(
            f"Hugging Face's {repository!r} has neither {' nor '.join(HUB_WEIGHTS)}. Download its weights, and give "
            "their path."
        )
    cause = failures[0].__cause__ or failures[0]
    raise CheckpointError(
        f"Hugging Face did not give {repository!r}: the download failed ({type(cause).__name__}: {cause}). Try again, "
        "or download it elsewhere and give its path."
    ) from failures[0]


def load_network(net: nn.Module, state: State, source: str, class_keys: Callable[[], Collection[str]]) -> bool:
    """Load every layer. Those that depend on the class count start afresh if it differs; returns whether it fit."""
    ours = net.state_dict()
    unused = tuple(f"roi_heads.{branch}" for branch in NON_BOX_BRANCHES)
    state = {key: value for key, value in _without_prefix(state, ours, source).items() if not key.startswith(unused)}
    fresh = set(_wrong_shapes(state, ours))
    if fresh:
        fresh &= set(class_keys())
    _load(net, state, source, optional=fresh, advice=_BACKBONE_ADVICE)
    if fresh:
        warn(f"{source} was trained for another number of classes, so {_layers(sorted(fresh))} starts untrained.")
    return not fresh


def load_without(net: nn.Module, state: State, source: str, head: Collection[str]) -> None:
    """Load everything but the keys in `head`."""
    _load(net, _without_prefix(state, net.state_dict(), source), source, optional=head)


def load_backbone(backbone: nn.Module, state: State, source: str, classifier: str | None) -> None:
    """Load a detector's backbone from another detector's weights, or from those of torchvision's `classifier`."""
    ours = backbone.state_dict()
    own = _without_prefix(state, ours, source)
    if classifier is None or all(key in own or may_be_absent(key) for key in ours):
        _load(backbone, own, source)
        return
    # Detectors regroup and rename a classifier's layers, but keep their order.
    with torch.device("meta"):
        original = models.get_model(classifier)
    head = [
        f"{path}.{name}" for path, m in original.named_modules() if isinstance(m, nn.Linear) for name in m.state_dict()
    ]
    _load(original, _without_prefix(state, original.state_dict(), source), source, optional=head, assign=True)
    pairs = list(zip(_convolutions_and_norms(backbone), _convolutions_and_norms(original), strict=False))
    for position, ((_, layer), (_, pretrained)) in enumerate(pairs):
        if _wrong_shapes(pretrained.state_dict(), layer.state_dict()):
            rest = listing([path for (path, _), _ in pairs[position:]], 3)
            warn(
                f"This detector's backbone ends narrower than {classifier}, so its last layers start untrained: {rest}."
            )
            return
        values = {key: value for key, value in pretrained.state_dict().items() if not value.is_meta}
        layer.load_state_dict(values, strict=False)


def _convolutions_and_norms(net: nn.Module) -> list[tuple[str, Any]]:
    kinds = (nn.Conv2d, nn.BatchNorm2d, FrozenBatchNorm2d)
    return [(path, layer) for path, layer in net.named_modules() if isinstance(layer, kinds)]


def _without_prefix(state: State, ours: State, source: str) -> dict[str, Any]:
    """The tensors under the prefix (`module.`, `net.`) that gives the most of our keys, without it."""
    return weights_for(ours, {key: value for key, value in state.items() if isinstance(value, Tensor)}, source)


def _wrong_shapes(state: State, ours: State) -> list[str]:
    return [key for key in ours if key in state and state[key].shape != ours[key].shape]


def _load(
    net: nn.Module, state: State, source: str, *, optional: Collection[str] = (), advice: str = "", assign: bool = False
) -> None:
    ours = net.state_dict()
    state = {key: value for key, value in state.items() if key not in optional}
    if wrong := _wrong_shapes(state, ours):
        raise CheckpointError(
            f"{source} has other sizes than this network: '{wrong[0]}' is {list(state[wrong[0]].shape)}, not "
            f"{list(ours[wrong[0]].shape)}. Name the model that it belongs to; if it is pruned, pass it as checkpoint."
        )
    missing, extra = net.load_state_dict(with_versions(state, net), strict=False, assign=assign)
    if missing := [key for key in missing if key not in optional and not may_be_absent(key)]:
        raise CheckpointError(
            f"{source} lacks these layers: {_layers(missing)}. {advice or 'Give weights of this architecture.'}"
        )
    if extra:
        raise CheckpointError(f"{source} belongs to a larger network: this one has no {_layers(extra)}.")


def _layers(keys: Collection[str]) -> str:
    return listing(dict.fromkeys(key.removesuffix(".weight").removesuffix(".bias") for key in keys), 40)
