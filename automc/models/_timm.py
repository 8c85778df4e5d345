from typing import Any

from automc.models._adapter import BuildOptions, BuiltModel, ModelAdapter, Preprocess, import_extra


class TimmAdapter(ModelAdapter):
    """Builds `timm:` models, each with the preprocessing that its weights were trained for."""

    @staticmethod
    def build(name: str, options: BuildOptions, /, **args: Any) -> BuiltModel:
        args.setdefault("pretrained", options.download)
        model = import_extra("timm", "timm", "a timm: model").create_model(name, **args)
        chosen = {"aux_logits": model.aux_logits} if hasattr(model, "aux_logits") else {}
        published = getattr(model, "pretrained_cfg", {})
        # timm silently leaves out the checkpoint's classifier where the number of classes differs.
        resized = args.get("num_classes") not in (None, published.get("num_classes"))
        if not (args["pretrained"] and resized) or args.get("checkpoint_path"):
            return BuiltModel(model, chosen)
        heads = published.get("classifier") or ()
        prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        return BuiltModel(model, chosen, tuple(key for key in model.state_dict() if key.startswith(prefixes)))

    @staticmethod
    def source_image_settings(name: str, model: Any, args: dict[str, Any], preprocess: Preprocess) -> dict[str, Any]:
        from timm.data import resolve_model_data_config

        found = resolve_model_data_config(model, args)
        channels, height, width = found["input_size"]
        return {
            "size": args.get("img_size", height if height == width else [height, width]),
            "channels": channels,
            "mean": found["mean"][:channels],
            "std": found["std"][:channels],
            "resize": "stretch" if found["crop_mode"] == "squash" else "crop",
            "crop": min(found["crop_pct"], 1.0),
            "interpolation": found["interpolation"],
        }
