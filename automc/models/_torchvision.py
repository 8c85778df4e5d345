from inspect import signature
from typing import Any

from torch import nn

from automc.core import InputError
from automc.models._adapter import BuildOptions, BuiltModel, ModelAdapter, Preprocess
from automc.models._torchvision_detectors import TorchvisionDetectorAdapter


class TorchvisionAdapter(ModelAdapter):
    """Builds `torchvision:` models, each with the preprocessing that its weights were trained for."""

    @staticmethod
    def build(name: str, options: BuildOptions, /, **args: Any) -> BuiltModel:
        from torchvision.models import get_model, get_model_builder, get_model_weights

        # A detector without weights would still download its backbone's.
        untrained: dict[str, Any] = {"weights": None}
        if "weights_backbone" in signature(get_model_builder(name)).parameters:
            untrained["weights_backbone"] = None
        args = ({"weights": "DEFAULT"} if options.download else untrained) | args
        weights = get_model_weights(name).verify(args["weights"])
        if not weights or args.get("num_classes") in (None, len(weights.meta.get("categories", ()))):
            model = get_model(name, **args)
            chosen = _chosen_args(model)
            if options.download and not weights and TorchvisionDetectorAdapter.accepts(model):
                # SSDlite's very shape depends on whether its backbone came pretrained.
                chosen["weights_backbone"] = args.get("weights_backbone", "DEFAULT")
            return BuiltModel(model, chosen)
        # torchvision's builders refuse weights for another number of classes.
        pretrained = get_model(name, **{key: value for key, value in args.items() if key != "num_classes"})
        model = get_model(name, **args | _chosen_args(pretrained) | untrained)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        fitting = {key: tensor for key, tensor in pretrained.state_dict().items() if shapes.get(key) == tensor.shape}
        missing = model.load_state_dict(fitting, strict=False).missing_keys
        return BuiltModel(model, _chosen_args(model), tuple(missing))

    @staticmethod
    def source_image_settings(name: str, model: Any, args: dict[str, Any], preprocess: Preprocess) -> dict[str, Any]:
        from torchvision.models import get_model_weights

        if TorchvisionDetectorAdapter.accepts(model):
            return {}
        found = get_model_weights(name).verify(args.get("weights") or "DEFAULT").transforms()
        if not hasattr(found, "mean"):
            raise InputError(
                f"model.source: of torchvision's detectors, Faster R-CNN and SSD are supported, not {name}"
            )
        if not hasattr(found, "crop_size"):
            return {"channels": 3, "mean": found.mean, "std": found.std}
        return {
            "size": found.crop_size[0],
            "channels": 3,
            "mean": found.mean,
            "std": found.std,
            "crop": min(found.crop_size[0] / found.resize_size[0], 1.0),
            "interpolation": found.interpolation.value,
        }


def _chosen_args(model: nn.Module) -> dict[str, Any]:
    """The arguments that torchvision sets by itself when it loads weights."""
    chosen = {name: getattr(model, name) for name in ("transform_input", "aux_logits") if hasattr(model, name)}
    return chosen | ({"aux_loss": True} if getattr(model, "aux_classifier", None) else {})
