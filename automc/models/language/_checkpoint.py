"""An `hf:` language model's config and weights. Each tensor is read when it is needed, in its stored precision."""

import hashlib
import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from automc.config import ModelConfig, split_hub
from automc.core import HEAD, DecoderLayout, InputError, block_of, first_line, renumbered
from automc.models.huggingface._checkpoint_files import find_file, read_json
from automc.models.huggingface._head import hub_args, transformers

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""llama.cpp's name for each `model_type` that is supported."""
_ROTARY_KINDS = "default", "linear", "llama3", "yarn"
_WEIGHTS = "model.safetensors"


def is_causal_model(section: ModelConfig | None) -> bool:
    """Whether the source is an `hf:` checkpoint that was saved as a language model of a supported architecture."""
    hub = split_hub(section.source or "") if section else None
    if not (section and hub and hub[0] == "hf") or "head" in section.args:
        return False
    # Loading the model says why it cannot be found.
    with suppress(OSError, ValueError):
        config = read_json(hub[1], "config.json", section.args)
        saved_as = (config.get("architectures") or [""])[0]
        if config.get("model_type") in ARCHITECTURES and saved_as.endswith("ForCausalLM"):
            # Some sentence encoders name the head that they were pretrained with.
            return find_file(hub[1], "modules.json", section.args) is None
    return False


@dataclass(frozen=True)
class LanguageCheckpoint:
    """A checkpoint that has been checked against its config."""

    name: str
    config: Any
    """That of transformers."""
    layout: DecoderLayout
    files: dict[str, Path]
    """By tensor."""

    @classmethod
    def open(cls, section: ModelConfig | None) -> "LanguageCheckpoint":
        hub = split_hub(section.source or "") if section else None
        if not (section and hub and hub[0] == "hf"):
            raise InputError(
                "task: language_model takes model.source: hf:NAME, or hf:FOLDER for a model from save_pretrained"
            )
        name = hub[1]
        if others := section.args.keys() - hub_args(section.args).keys():
            raise InputError(f"model.args.{min(others)}: a language model is taken as its checkpoint describes it")
        try:
            config = transformers().AutoConfig.from_pretrained(name, trust_remote_code=False, **section.args)
        except (OSError, ValueError) as error:
            raise InputError(f"model.source: {name} cannot be loaded: {first_line(error)}") from None
        _check_config(name, config)
        layout = layout_of(config)
        return cls(name, config, layout, _find_tensors(name, section.args, layout))

    def tensor(self, name: str) -> Tensor:
        # The file is opened each time, since pages that stay mapped would count as memory in use.
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.layout).encode())
        for path in sorted(set(self.files.values())):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def stored_config(content: bytes, where: object) -> Any:
    """The transformers config from a model folder's `config.json`, which may come from anyone."""
    try:
        values = json.loads(content)
        if values["model_type"] not in ARCHITECTURES:
            raise ValueError(f"{values['model_type']!r} is not a supported architecture")
        # Keys that are no fields, such as the name of an attention kernel to download, are not the model's.
        kind = transformers().CONFIG_MAPPING[values["model_type"]]
        return kind(**{key: values[key] for key in values.keys() & kind().to_dict().keys() if not key.startswith("_")})
    except Exception as error:  # Its validation has errors of its own.
        raise InputError(f"{where} is damaged: {first_line(error)}") from None


def with_weights(config: Any, tensors: dict[str, Tensor]) -> nn.Module:
    """The model of transformers that has just these tensors. Its blocks are numbered again, if some are gone."""
    blocks = sorted({block for name in tensors if (block := block_of(name)) is not None})
    config = deepcopy(config)
    config.num_hidden_layers = len(blocks)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[index] for index in blocks]
    model = transformers().AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict({renumbered(name, blocks): tensor for name, tensor in tensors.items()}, strict=False)
    return model.eval()


def _check_config(name: str, config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise InputError(
            f"model.source: {name} has the architecture {config.model_type}. task: language_model supports only "
            "Llama, Mistral, Qwen2 and Qwen3"
        )
    saved_as, rotary = (config.architectures or ["ForCausalLM"])[0], config.rope_parameters
    refusals = {
        f"it is a {saved_as}, which does not predict tokens": not saved_as.endswith("ForCausalLM"),
        "it is quantized already; start from the original": getattr(config, "quantization_config", None),
        f"llama.cpp runs its architecture with SiLU, not {config.hidden_act}": config.hidden_act != "silu",
        f"its rotary embedding is of the kind {rotary['rope_type']}": rotary["rope_type"] not in _ROTARY_KINDS,
        "its rotary embedding covers only part of a head": rotary.get("partial_rotary_factor", 1) != 1,
        "llama.cpp runs Qwen3 without biases": config.model_type == "qwen3" and config.attention_bias,
    }
    for reason, applies in refusals.items():
        if applies:
            raise InputError(f"model.source: {name} is not supported: {reason}")


def layout_of(config: Any) -> DecoderLayout:
    with torch.device("meta"):
        model = transformers().AutoModelForCausalLM.from_config(config)
    rotary = type(model.model.rotary_emb)(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes[f"{HEAD}.weight"]
    return DecoderLayout(
        blocks=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=2 * len(rotary.inv_freq),
        norm_epsilon=config.rms_norm_eps,
        frequencies=tuple(rotary.inv_freq.tolist()),
        rotary_gain=float(rotary.attention_scaling),
        shapes=shapes,
    )


def _find_tensors(name: str, args: dict[str, Any], layout: DecoderLayout) -> dict[str, Path]:
    shards = [_WEIGHTS]
    if find_file(name, _WEIGHTS, args) is None:
        shards = sorted(set(read_json(name, f"{_WEIGHTS}.index.json", args).get("weight_map", {}).values())) or shards
    files, shapes = {}, {}
    for shard in shards:
        if (path := find_file(name, shard, args)) is None:
            raise InputError(f"model.source: {name} has no {shard}. A language model's weights must be safetensors")
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    files[key], shapes[key] = path, tuple(file.get_slice(key).get_shape())
        except (SafetensorError, OSError) as error:
            raise InputError(f"model.source: {path} cannot be read: {error}") from None
    for key, shape in layout.shapes.items():
        if shapes.get(key) != shape:
            found = f"it has the shape {list(shapes[key])}" if key in shapes else "the checkpoint lacks it"
            raise InputError(f"model.source: {name}'s config needs {key} of shape {list(shape)}, but {found}")
    return {key: files[key] for key in layout.shapes}
