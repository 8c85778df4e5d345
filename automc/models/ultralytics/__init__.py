"""YOLO detectors from the ultralytics package, which is under the AGPL and is imported only for them."""

from automc.models.ultralytics._adapter import UltralyticsAdapter

__all__ = ["UltralyticsAdapter"]
