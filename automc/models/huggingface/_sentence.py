"""What sentence-transformers does around an encoder: a prompt before it, and pooling and dense layers after it."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from automc.core import InputError
from automc.models._checkpoint import read_state_dict
from automc.models.huggingface._checkpoint_files import find_file, read_json
from automc.models.huggingface._head import hub_args, transformers

# Older checkpoints have a flag for each mode. The modes that are set are concatenated in this order.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SETTINGS_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


@dataclass(frozen=True, eq=False)
class Dense:
    """A layer after the pooling. It is no module, so nothing trains or compresses it: it ships as it came."""

    weight: Tensor
    bias: Tensor | None
    activation: nn.Module

    def __call__(self, vectors: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(vectors)
        return self.activation(functional.linear(vectors, self.weight.to(vectors), bias))


@dataclass(frozen=True)
class SentencePipeline:
    """A checkpoint's steps from a text to its vector, besides the encoder. By default, the mean of the tokens."""

    modes: tuple[str, ...] = ("mean",)
    layers: tuple[Dense | None, ...] = ()
    """Those after the pooling, in order. None scales a vector to unit length."""
    dimensions: int | None = None
    """How many of a vector's first numbers are kept, as of a Matryoshka model's."""
    prompt: str = ""
    unpooled_tokens: int = 0
    """How many of the first tokens are a prompt that the pooling leaves out."""
    lower_case: bool = False
    max_length: int | None = None
    files: tuple[str, ...] = ()
    """The checkpoint's files that state all this."""

    def prepare(self, text: str) -> str:
        return (self.prompt + text).lower() if self.lower_case else self.prompt + text

    def pool(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        """Each text's vector, from those of its tokens, which are padded on the right."""
        positions = torch.ones_like(attention_mask).cumsum(1)
        mask = (attention_mask * (positions > self.unpooled_tokens)).unsqueeze(2).float()
        vectors = torch.cat([_pool(mode, tokens.float(), mask, positions.unsqueeze(2)) for mode in self.modes], 1)
        for layer in self.layers:
            vectors = layer(vectors) if layer else functional.normalize(vectors)
        return vectors[:, : self.dimensions]


def _pool(mode: str, tokens: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(mask == 0, torch.finfo(tokens.dtype).min).amax(1)
    if mode == "cls":
        weights = mask * (mask.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif mode == "weightedmean":
        weights = mask * positions
    else:
        weights = mask
    total = weights.sum(1).clamp_min(1e-9)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def pools_sentences(name: str, args: dict[str, Any]) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(name, args))


def cross_encoder_files(name: str, args: dict[str, Any]) -> tuple[str, ...]:
    """The files in which sentence-transformers saves a CrossEncoder's settings, such as its scores' activation."""
    return _SETTINGS_FILES if [kind for kind, _ in _modules(name, args)] == ["Transformer"] else ()


def read_pipeline(name: str, args: dict[str, Any], prompt_name: str | None) -> SentencePipeline:
    settings = read_json(name, "config_sentence_transformers.json", args)
    modules, prompt = _modules(name, args), _prompt(name, settings, prompt_name)
    if not modules:
        return SentencePipeline(prompt=prompt)
    if (kind := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise InputError(f"model.source: {name} is a {kind} made of modules, which is not supported")
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"} or modules[0][1].parts:
        raise InputError(
            f"model.source: the modules of {name} are {', '.join(kinds)}. automc takes a Transformer in the "
            "checkpoint's own folder, then Pooling, and then any Dense and Normalize"
        )
    pooling, encoder = _config(name, modules[1][1], args), read_json(name, "sentence_bert_config.json", args)
    # Normalize has no files, and each that is asked for may cost a request to the hub.
    folders = [folder for kind, folder in modules if kind in ("Pooling", "Dense")]
    weights = [_weights_file(name, folder, args) for kind, folder in modules if kind == "Dense"]
    return SentencePipeline(
        modes=_modes(name, pooling),
        layers=tuple(_dense(name, folder, args) if kind == "Dense" else None for kind, folder in modules[2:]),
        dimensions=settings.get("truncate_dim"),
        prompt=prompt,
        unpooled_tokens=_prompt_length(name, args, prompt) if prompt and not pooling.get("include_prompt", True) else 0,
        lower_case=bool(encoder.get("do_lower_case")),
        max_length=encoder.get("max_seq_length"),
        files=(*_SETTINGS_FILES, *(str(folder / "config.json") for folder in folders), *weights),
    )


def _modules(name: str, args: dict[str, Any]) -> list[tuple[str, PurePosixPath]]:
    """The class and the folder of each."""
    listed = read_json(name, "modules.json", args)
    modules = [(each["type"].rpartition(".")[2], PurePosixPath(each["path"])) for each in listed]
    for _, folder in modules:
        if folder.is_absolute() or ".." in folder.parts:
            raise InputError(f"model.source: the modules.json of {name} names {folder}, outside the checkpoint")
    return modules


def _config(name: str, folder: PurePosixPath, args: dict[str, Any]) -> dict[str, Any]:
    if not (config := read_json(name, str(folder / "config.json"), args)):
        raise InputError(f"model.source: {name} lacks {folder}/config.json, which its modules.json needs")
    return config


def _modes(name: str, pooling: dict[str, Any]) -> tuple[str, ...]:
    stated = pooling.get("pooling_mode") or [mode for flag, mode in _MODE_OF_FLAG.items() if pooling.get(flag)]
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(_MODE_OF_FLAG.values()):
        raise InputError(f"model.source: {name} pools by {min(unknown)!r}, which is not supported")
    return modes or ("mean",)


def _weights_file(name: str, folder: PurePosixPath, args: dict[str, Any]) -> str:
    for file in (str(folder / "model.safetensors"), str(folder / "pytorch_model.bin")):
        if find_file(name, file, args):
            return file
    raise InputError(f"model.source: {name} lacks the weights of {folder}")


def _dense(name: str, folder: PurePosixPath, args: dict[str, Any]) -> Dense:
    config = _config(name, folder, args)
    activation = config.get("activation_function", "torch.nn.Tanh")
    kind = activation.rpartition(".")[2]
    is_known = activation.startswith("torch.nn.") and kind in ("Identity", *nn.modules.activation.__all__)
    if (
        not is_known
        or config.get("use_residual")
        or config.get("module_input_name") not in (None, "sentence_embedding")
    ):
        raise InputError(
            f"model.source: {folder} of {name} is not supported. A Dense must be a linear layer on the pooled "
            "vector, with one of torch's activations and no residual"
        )
    path = find_file(name, _weights_file(name, folder, args), args)
    assert path is not None
    weights = read_state_dict(path)
    return Dense(weights["linear.weight"], weights.get("linear.bias"), getattr(nn, kind)())


def _prompt(name: str, settings: dict[str, Any], prompt_name: str | None) -> str:
    prompts, chosen = settings.get("prompts") or {}, prompt_name or settings.get("default_prompt_name")
    if chosen and chosen not in prompts:
        raise InputError(f"model.args.prompt_name: {name} has no prompt {chosen!r}, only {list(prompts)}")
    return prompts[chosen] if chosen else ""


def _prompt_length(name: str, args: dict[str, Any], prompt: str) -> int:
    """A prompt's number of tokens, with the special token before it and without the one after."""
    tokenizer = transformers().AutoTokenizer.from_pretrained(name, **hub_args(args))
    ids = tokenizer(prompt)["input_ids"]
    return len(ids) - 1 if ids[-1] in tokenizer.all_special_ids else len(ids)
