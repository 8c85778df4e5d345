import json
import re

from automc.config._document import Document, lookup
from automc.core import InputError

_ANY = r".*"
_DATA = r"\{.*|\w+://.*"

# What the design names and this version lacks: each key, with a pattern for the values that are refused.
_UNSUPPORTED = {
    "task": r"detection|embedding|.+:.+",
    "data.train": _DATA,
    "data.validation": _DATA,
    "data.test": _DATA,
    "data.augment": r".+:.+",
    "data.memory": _ANY,
    "target.runtime": r"openvino|litert|tensorrt",
    "target.shapes": _ANY,
    "target.opset": _ANY,
    "target.resource": _ANY,
    "target.command": _ANY,
    "cluster.storage": _ANY,
    "cluster.dashboard": _ANY,
}


def refuse_unsupported(document: Document) -> None:
    for key, pattern in _UNSUPPORTED.items():
        value = lookup(document, key)
        text = value if isinstance(value, str) else json.dumps(value, skipkeys=True)
        if value is not None and re.fullmatch(pattern, text, re.DOTALL):
            what = key if pattern == _ANY else f"{key}: {text}"
            raise InputError(f"{what} is not supported by this version of automc")
