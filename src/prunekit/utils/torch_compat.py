"""Every private torch name that prunekit uses, each with the reason that no public one serves."""

from types import ModuleType

from torch import nn

# The bases of the layer families. Their public classes are many, and other libraries derive from the bases.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.conv import _ConvNd as ConvNd
from torch.nn.modules.dropout import _DropoutNd as DropoutNd
from torch.nn.parallel import DistributedDataParallel

__all__ = ["BatchNorm", "ConvNd", "DropoutNd", "NormBase"]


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


def is_lost_to_fork(backend: ModuleType) -> bool:
    """Whether the parent process used this accelerator before it forked. `torch.mps` has no `is_initialized` to ask."""
    return bool(getattr(backend, "_is_in_bad_fork", bool)())


def is_compiled(model: nn.Module) -> bool:
    """Whether any part is compiled: by `torch.compile`, in place, or by Lightning. torch has no public test."""
    return any(
        "_orig_mod" in module._modules or vars(module).get("_compiler_ctx") or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )


def compiled_graphs() -> int:
    """How many graphs have been compiled so far. No public hook tells of a recompilation."""
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])
