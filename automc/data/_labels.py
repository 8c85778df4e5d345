from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from automc.core import InputError
from automc.data._examples import Examples


def encode_labels(
    splits: Mapping[str, Examples], classes: Sequence[int | str] | None
) -> tuple[dict[str, np.ndarray], tuple[int | str, ...]]:
    """Each split's output indices, and the labels in output order: none if the labels are indices already."""
    texts = {name: _texts(examples) for name, examples in splits.items()}
    if classes:
        complaint = f"is not in data.classes ({_some(classes)})"
    elif any(isinstance(label, str) for label in splits["train"].labels):
        classes = sorted(set(texts["train"]))
        complaint = f"is not in the training data ({_some(classes)}). If it is a class, list them all in data.classes"
    else:
        complaint = "is not an output index (0, 1, 2, ...). List the labels in output order in data.classes"

    if classes:
        outputs = {str(label): index for index, label in enumerate(classes)}
        if len(outputs) < len(classes):
            twice = next(label for index, label in enumerate(classes) if outputs[str(label)] != index)
            raise InputError(f"data.classes lists {twice!r} twice")
    else:
        # Eighteen digits always fit in an int64.
        outputs = {text: int(text) for text in set().union(*texts.values()) if text.isdecimal() and len(text) <= 18}

    targets = {}
    for name, examples in splits.items():
        targets[name] = np.array([outputs.get(text, -1) for text in texts[name]], np.int64)
        if targets[name].min() < 0:
            row = int(targets[name].argmin())
            raise InputError(f"{examples.locate(row)}: the label {examples.labels[row]!r} {complaint}")
    return targets, tuple(classes or ())


def _texts(examples: Examples) -> list[str]:
    """The labels as text, so that 7, 7.0 and "7" are the same."""
    texts = []
    for row, label in enumerate(examples.labels):
        if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
            texts.append(str(int(label)))
        elif isinstance(label, str) and label.strip():
            texts.append(label)
        elif label is None or isinstance(label, str):
            raise InputError(f"{examples.locate(row)}: the label is missing")
        else:
            raise InputError(f"{examples.locate(row)}: a label must be one whole number or text, not {label!r:.60}")
    return texts


def _some(labels: Iterable[int | str]) -> str:
    shown = [repr(label) for label in labels]
    return ", ".join(shown if len(shown) <= 10 else [*shown[:10], "..."])
