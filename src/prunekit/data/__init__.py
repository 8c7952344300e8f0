"""Ready data modules, and the readers behind them."""

from typing import TYPE_CHECKING

from prunekit.utils.lazy import lazy_names

if TYPE_CHECKING:
    from prunekit.data.classification import IDXDataModule as IDXDataModule
    from prunekit.data.classification import ImageFolderDataModule as ImageFolderDataModule
    from prunekit.data.detection import COCODataModule as COCODataModule
    from prunekit.data.detection import DetectionDataModule as DetectionDataModule
    from prunekit.data.detection import VOCDataModule as VOCDataModule
    from prunekit.data.detection import YOLODataModule as YOLODataModule
    from prunekit.data.layouts import read as read
    from prunekit.data.shapes import write_shapes as write_shapes

# Imported on first use: the readers need no torch, so `prunekit data` answers at once.
_HOMES = {
    "COCODataModule": "detection",
    "DetectionDataModule": "detection",
    "IDXDataModule": "classification",
    "ImageFolderDataModule": "classification",
    "VOCDataModule": "detection",
    "YOLODataModule": "detection",
    "read": "layouts",
    "write_shapes": "shapes",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
