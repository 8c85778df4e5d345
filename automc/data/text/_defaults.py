"""The columns of texts and of labels, for a config that does not name them."""

from pathlib import Path

from automc.config import DataConfig
from automc.core import InputError
from automc.data._targets import TargetFormat
from automc.data.encode._labels import some
from automc.data.readers._files import files_matching
from automc.data.readers._table import Table
from automc.data.text._format import TextTargets


def with_text_columns(config: DataConfig, target_format: TargetFormat) -> tuple[DataConfig, tuple[str, ...]]:
    """Takes them from the file that is scored. Also gives a warning if a column that may hold labels goes unused."""
    key, files = ("data.validation", config.validation) if config.validation else ("data.train", config.train)
    names_label = "label" in config.model_fields_set
    if not isinstance(files, str) or Path(files).is_dir() or (config.text and names_label):
        return config, ()
    path = files_matching(Path(files), key)[0]
    is_text_task = isinstance(target_format, TextTargets)
    usual = target_format if isinstance(target_format, TextTargets) else TextTargets()
    table = usual.read_table(path, key, config)
    config = config.model_copy(update={"text": config.text or _text_columns(table, usual.usual_texts)})
    if names_label:
        return config, ()
    if label := next((name for name in usual.usual_labels if table.columns_named(name)), None):
        return config.model_copy(update={"label": (label,)}), ()
    used = {column for name in (*config.text, config.group or "") for column in table.columns_named(name)}
    others = [name for name in table.names if name not in used]
    if others and not is_text_task:
        return config, ()
    warning = (
        f"Without data.label, the score is against the original's own answers. {path.name} also has {some(others)}."
    )
    return config.model_copy(update={"label": ("none",)}), (warning,) if others else ()


def _text_columns(table: Table, usual: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    for names in usual:
        if all(map(table.columns_named, names)):
            return names
    if len(table.names) == 1:
        return tuple(table.names)
    raise InputError(f"Set data.text to the column of texts, or to two for pairs. {table.path} has {some(table.names)}")
