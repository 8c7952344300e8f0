"""Layers that bring a student's and a teacher's features to one shape. Any other `nn.Module` serves too."""

from prunekit.distill.connectors import ConvConnector, NormConnector, ResizeConnector

__all__ = ["ConvConnector", "NormConnector", "ResizeConnector"]
