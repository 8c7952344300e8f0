"""Every private torch name that prunekit uses, each with the reason that no public one serves."""

# The bases of the layer families. Their public classes are many, and other libraries derive from the bases.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.conv import _ConvNd as ConvNd
from torch.nn.modules.dropout import _DropoutNd as DropoutNd

__all__ = ["BatchNorm", "ConvNd", "DropoutNd", "NormBase"]
