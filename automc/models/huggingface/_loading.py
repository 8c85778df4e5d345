"""Chooses the head for a checkpoint, and loads it."""

from inspect import signature
from typing import Any

from torch import nn

from automc.core import InputError
from automc.models._adapter import BuildOptions, BuiltModel, ModelAdapter, Preprocess
from automc.models.huggingface._head import HEAD_ATTRIBUTE, ClassifierAdapter, HeadAdapter, hub_args, transformers
from automc.models.huggingface._processor import processor_settings
from automc.models.huggingface._sentence import pools_sentences
from automc.models.huggingface._text import TEXT_HEADS, SentenceEncoderAdapter
from automc.models.huggingface._vision import VISION_HEADS, ImageDetectorAdapter

HEADS = {head.name: head for head in (*TEXT_HEADS, *VISION_HEADS)}


class HuggingFaceAdapter(ModelAdapter):
    """Builds `hf:` models, each with its checkpoint's own head unless the user asks to train a new one."""

    @staticmethod
    def build(name: str, options: BuildOptions, /, **args: Any) -> BuiltModel:
        own_args = {key: args.pop(key) for key in ("head", "prompt_name") if key in args}
        named = own_args.get("head")
        # Plain attention exports to fewer operators than the fused kind.
        config, loading = transformers().AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **{"attn_implementation": "eager"} | args
        )
        head = _named_head(named) if named else _choose_head(name, config, options, args)
        auto_class = getattr(transformers(), head.auto_class)
        # Manifests without a `head` are those of classifiers.
        chosen: dict[str, Any] = {} if issubclass(head, ClassifierAdapter) else {"head": head.name}
        new_weights: list[str] = []
        if options.download:
            model, new_weights = _from_pretrained(auto_class, name, config, loading | hub_args(args))
        else:
            model = auto_class.from_config(config, **{key: args[key] for key in args.keys() & {"add_pooling_layer"}})
        if new_weights and all(key.startswith("pooler.") for key in new_weights) and _pooler_is_optional(model):
            model.pooler, new_weights, chosen["add_pooling_layer"] = None, [], False
        if head is SentenceEncoderAdapter and _pooler_is_optional(model) and options.download:
            model.pooler, chosen["add_pooling_layer"] = None, False
        setattr(model, HEAD_ATTRIBUTE, head.name)
        head.set_up(model, name, args | own_args)
        return BuiltModel(model.float(), chosen, tuple(new_weights))

    @staticmethod
    def adopt(model: nn.Module, args: dict[str, Any]) -> nn.Module:
        if "head" in args:
            setattr(model, HEAD_ATTRIBUTE, args["head"])
        if args.get("add_pooling_layer") is False:
            model.pooler = None  # type: ignore[assignment]
        return model

    @staticmethod
    def source_image_settings(name: str, model: Any, args: dict[str, Any], preprocess: Preprocess) -> dict[str, Any]:
        if not _takes_images(model.config):
            return {}
        return processor_settings(name, args, preprocess, whole_image=ImageDetectorAdapter.accepts(model))


def _named_head(name: str) -> type[HeadAdapter]:
    if name not in HEADS:
        raise InputError(f"model.args.head: expected one of {', '.join(HEADS)}, got {name!r}")
    return HEADS[name]


def _choose_head(name: str, config: Any, options: BuildOptions, args: dict[str, Any]) -> type[HeadAdapter]:
    heads = VISION_HEADS if _takes_images(config) else TEXT_HEADS
    classifier, architecture = heads[0], (config.architectures or [""])[0]
    own = next((head for head in heads if _was_saved_with(head, architecture, config)), None)
    # Some sentence encoders name the head that they were pretrained with.
    if own is None and heads is TEXT_HEADS and _is_encoder(config) and pools_sentences(name, args):
        own = SentenceEncoderAdapter
    may_add_head = options.trains_new_weights or not options.download or not (architecture or own)
    if options.task is not None:
        chosen = next((head for head in (own, *heads) if head and options.task in head.tasks), None)
    elif may_add_head and (own is None or own.auto_class == "AutoModel"):
        chosen = classifier
    else:
        chosen = own
    # A bare backbone has no head that could be misapplied.
    if chosen and (chosen is own or may_add_head or (chosen.auto_class == "AutoModel" and _is_encoder(config))):
        return chosen
    found = f"model.source: {name} is a {architecture or config.model_type}"
    if chosen:
        raise InputError(
            f"{found}, which has no head for `task: {options.task}`. To train one, set `pretrain` or `space: none`"
        )
    supported = ", ".join(f"*{ending}" for head in heads for ending in head.architectures)
    for_task = f" for `task: {options.task}`" if options.task else ""
    is_pretraining = architecture.endswith(("ForMaskedLM", "ForPreTraining"))
    as_encoder = "For its encoder alone, set `task: embedding`. " if is_pretraining else ""
    raise InputError(
        f"{found}, which is not supported{for_task}. Of its kind, `hf:` takes {supported}. {as_encoder}"
        "To train a new classifier on it, set `pretrain` or `space: none`"
    )


def _was_saved_with(head: type[HeadAdapter], architecture: str, config: Any) -> bool:
    if not architecture.endswith(head.architectures):
        return False
    if head.auto_class != "AutoModel":
        return True
    # GPT2LMHeadModel and CLIPModel end as backbones do.
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return architecture in MODEL_MAPPING_NAMES.values() and _is_encoder(config)


def _is_encoder(config: Any) -> bool:
    """Whether the bare model takes one kind of input: it has no decoder, and no towers for text and images."""
    return not getattr(config, "is_encoder_decoder", False) and "text_config" not in config.sub_configs


def _takes_images(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as auto

    return config.model_type in {
        *auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
        *auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
        *auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    }


def _from_pretrained(auto_class: Any, name: str, config: Any, loading: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint did not supply."""
    logging = transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its table of missing weights would come before automc's own message.
    try:
        model, report = auto_class.from_pretrained(
            name, config=config, **{"ignore_mismatched_sizes": True} | loading, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _pooler_is_optional(model: Any) -> bool:
    return "add_pooling_layer" in signature(type(model).__init__).parameters
