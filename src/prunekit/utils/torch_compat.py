"""Every private name of torch and torchvision that prunekit uses, each with the reason that no public one serves."""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# A dispatch mode's own look at tensors must not reach the function modes above it. Only this turns those off.
from torch._C import DisableTorchFunction

# The types of `torch.ops.aten.add.Tensor` and `torch.ops.aten.add`, which have no public name.
from torch._ops import OpOverload, OpOverloadPacket

# The bases of the layer families. Their public classes are many, and other libraries derive from the bases.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.conv import _ConvNd as ConvNd
from torch.nn.modules.dropout import _DropoutNd as DropoutNd
from torch.nn.parallel import DistributedDataParallel

# Only the innermost function mode can step aside, and nothing public says which that is.
from torch.overrides import _get_current_function_mode as current_function_mode

# torch documents dispatch modes, which alone see the ops of TorchScript and of extensions, but exports none.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode
from torch.utils._python_dispatch import _pop_mode_temporarily as without_dispatch_mode

__all__ = [
    "BatchNorm",
    "ConvNd",
    "DisableTorchFunction",
    "DropoutNd",
    "NormBase",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "current_dispatch_mode",
    "current_function_mode",
    "without_dispatch_mode",
]

# A module's own parts. The public listings skip aliases and empty slots, and are several times slower.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def put_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or a buffer. `setattr` would run the class's own code and the global registration hooks."""
    (own_parameters(module) if name in module._parameters else own_buffers(module))[name] = tensor


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The public way to tell is `state_dict`, which runs the user's hooks."""
    return module._non_persistent_buffers_set


def with_versions(weights: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """`weights` with the modules' versions, which a `state_dict` hides in an attribute. MNASNet loads none without.

    Where a key is not the module's, its parts get no version, and so rename the keys of their older releases.
    """
    own, versioned = module.state_dict(keep_vars=True), OrderedDict(weights)
    versions, is_current = getattr(own, "_metadata", {}), weights.keys() <= own.keys()
    vars(versioned)["_metadata"] = {path: entry for path, entry in versions.items() if is_current or not path}
    return versioned


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks before and after `forward`. torch can add hooks, but not list them."""
    return module._forward_pre_hooks, module._forward_hooks


def state_dict_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The same for the hooks ahead of `state_dict`."""
    return module._state_dict_pre_hooks


def global_forward_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """The same for the hooks that every module runs."""
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def bare_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes of a module that has only these children. No public call leaves a subclass's own behind."""
    return {**vars(nn.Module()), "_modules": module._modules, "training": module.training}


def refresh_flat_weights(rnn: nn.RNNBase) -> None:
    """An RNN keeps a list of its weights, which `flatten_parameters` reads and does not renew."""
    rnn._init_flat_weights()


def allow_fused_attention(attention: nn.MultiheadAttention, is_allowed: bool) -> None:
    """Without this flag `nn.TransformerEncoderLayer` calls `forward`. The public switch is for the whole process."""
    attention._qkv_same_embed_dim = is_allowed


ONE_CYCLE_PHASES = "_schedule_phases"  # the key under which OneCycleLR's state holds the steps at which it turns

# Tensors and autograd.


def version_of(tensor: Tensor) -> int:
    """A count of the writes to a tensor. Nothing public tells of a change in place without reading the values."""
    return tensor._version


def lazy_clone(tensor: Tensor) -> Tensor:
    """A clone that takes memory only once either side is written to. Every public clone copies at once."""
    return torch._lazy_clone(tensor)


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """torch can add hooks to a tensor, but not list them."""
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def in_backward() -> bool:
    """Whether a forward pass is activation checkpointing's recomputation, which announces itself to nobody."""
    return bool(torch._C._current_graph_task_id() != -1)


def in_autograd_function() -> bool:
    """Only an autograd.Function's forward turns off both kinds of gradient; forward mode has no public getter."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def qualified_name(op: OpOverloadPacket) -> str:
    """Such as "aten::add". `__name__` lacks the namespace, and `str` is for display."""
    return op._qualified_op_name


def forget_workers(loader: Any) -> None:
    """Part a copy of a DataLoader from the original's persistent workers, which it would otherwise reset."""
    vars(loader).update(_iterator=None, persistent_workers=False)  # past `__setattr__`, which refuses this


# Devices and DDP.


def is_lost_to_fork(backend: ModuleType) -> bool:
    """Whether the parent process used this accelerator before it forked. `torch.mps` has no `is_initialized` to ask."""
    return bool(getattr(backend, "_is_in_bad_fork", bool)())


def remove_reducer_hooks(ddp: DistributedDataParallel) -> None:
    """DDP has no public way to let go of the parameters that stay, and two reducers would both average them."""
    ddp._remove_autograd_hooks()


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """Make `ddp` average the parameters that its module has now. Unpickling builds a reducer, but leaves these out."""
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    ddp._module_parameters = [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
    ddp._static_graph_delay_allreduce_enqueued = False  # else a static graph's next gradients are not averaged
    ddp.__setstate__(ddp.__getstate__())
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


# `torch.compile` has no public way to tell what it has compiled, or to undo it.

COMPILER_PACKAGE = "torch._dynamo"
COMPILED_CHILD = "_orig_mod"  # the wrapper's name for the module, which is thus a level in its state_dict keys


def is_compile_wrapper(module: nn.Module) -> bool:
    return COMPILED_CHILD in module._modules


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper; any other module is returned as it is."""
    return own_children(module)[COMPILED_CHILD] if is_compile_wrapper(module) else module


def has_compiled_steps(module: nn.Module) -> bool:
    """Lightning unwraps a compiled LightningModule, and puts the compiled methods on the instance."""
    return bool(vars(module).get("_compiler_ctx"))


def is_compiled(model: nn.Module) -> bool:
    """Whether any part is compiled: by `torch.compile`, in place, or by Lightning."""
    return any(
        is_compile_wrapper(module) or has_compiled_steps(module) or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )


def is_compiler_loaded() -> bool:
    """If not, nothing is compiled. Every public call would import it, which takes a second."""
    return COMPILER_PACKAGE in sys.modules


def repeatable_backward() -> Any:
    """The context in which to compile a backward that runs twice. Only this setting stops it overwriting its inputs."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def compiled_graphs() -> int:
    """How many graphs have been compiled so far. No public hook tells of a recompilation."""
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])


# Exporting.

# torchvision's detectors call these by name and take no replacement, and neither exports faithfully.
BOX_DECODER = "models.detection._utils.BoxCoder.decode"
IMAGE_RESIZER = "models.detection.transform._resize_image_and_masks"


def assume(condition: Any) -> None:
    """Tell `torch.export` a fact about sizes. Its own error messages ask for this call."""
    torch._check(condition)


def shape_as_tensor(tensor: Tensor) -> Tensor:
    """A shape that stays free in a trace. Its alias in `torch.onnx.operators` is no longer public."""
    return torch._shape_as_tensor(tensor)


def outdate_compiled_graphs(module: nn.Module) -> None:
    """Call it with each hook that a module gains or loses. `torch.compile` does not look for new hooks, and would go on
    running what it compiled for any model of this class without one. It does check the types of these two dicts.
    """
    for name in ("_parameters", "_modules"):
        held = vars(module)[name]
        vars(module)[name] = OrderedDict(held) if type(held) is dict else dict(held)


def size_guards(program: Any) -> list[str]:
    """The conditions on its inputs that a torch.export program checks, as code. Nothing public lets one go."""
    return getattr(program, "_guards_code", [])


HUB_SAVE = "_save_pretrained"  # huggingface_hub's mixin writes its weights through this, for a folder and for a push
# Nothing public stops transformers' `generate` from sizing a static cache by the config.
STATIC_CACHE_SHAPE = "_get_static_cache_init_shape"


def hub_config(model: nn.Module) -> Any:
    """What a `PyTorchModelHubMixin` writes to its `config.json`. The mixin has no public accessor."""
    return getattr(model, "_hub_mixin_config", None)


# Lightning's names that are needed below trainer/, which has the others in compat.py.

# What ties a module to its run, or to compiled code, and must not be copied with it. The setters check what they get.
BOUND_TO_ORIGINAL = ("_trainer", "_fabric", "_compiler_ctx", "_compiled_call_impl")
# The saved hyperparameters by which LightningCLI says what to import. They are in checkpoints, and in no interface.
CLI_INSTANTIATOR, CLI_CLASS_PATH = "_instantiator", "_class_path"
