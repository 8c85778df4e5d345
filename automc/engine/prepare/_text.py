"""What a model of texts adds to the inputs: its data's columns, its tokenizer, and the files that serve it."""

from torch import nn

from automc.config import Config, ModelConfig, split_hub
from automc.core import TASKS, InputError, ModelFile
from automc.data import TargetFormat
from automc.data.text import with_text_columns
from automc.engine.trial._workload import SERVING_FOLDER
from automc.models import SentenceEncoderAdapter, TextAdapter, Tokenizer, adapter_of, serving_files


def with_text_defaults(config: Config, model: nn.Module, own_task: bool) -> tuple[Config, tuple[str, ...]]:
    """The config with the columns that it left out, and any warning."""
    adapter, data = adapter_of(model), config.data
    if own_task and isinstance(adapter, SentenceEncoderAdapter):
        adapter.pipeline = None
    if config.metric == "neighbours":
        data = data.model_copy(update={"label": ("none",)})
    warnings: tuple[str, ...] = ()
    if data.text or data.tokenizer or isinstance(adapter, TextAdapter):
        text_format = TargetFormat() if own_task else TASKS[config.task]().text_format(config, model)
        data, warnings = with_text_columns(data, text_format)
    if (data.max_length or data.tokenizer) and not data.text:
        raise InputError(f"data.{'tokenizer' if data.tokenizer else 'max_length'}: is for data.text, which is not set")
    if data.unlabelled and config.metric not in (None, "neighbours"):
        raise InputError(f"metric: {config.metric} needs labels, and the data has none. Set data.label")
    return config.model_copy(update={"data": data}), warnings


def text_files(section: ModelConfig | None, model: nn.Module, tokenizer: Tokenizer | None) -> dict[str, ModelFile]:
    """What goes into each model's folder. `section` is None for a model that was passed from Python."""
    if tokenizer is None:
        return {}
    files = {"tokenizer.json": tokenizer.file()}
    if section and isinstance(adapter_of(model), TextAdapter) and (hub := split_hub(section.source or "")):
        served = serving_files(hub[1], section.args, model, tokenizer)
        files |= {f"{SERVING_FOLDER}/{name}": content for name, content in served.items()}
    return {name: ModelFile(content) for name, content in files.items()}
