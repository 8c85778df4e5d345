"""Which examples a compressed classifier gets wrong that the original did not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from automc.core import ClassChange, Mistake, Mistakes

_MOST_CLASSES = 10
_MOST_EXAMPLES = 20


def find_mistakes(labels: Tensor, original: Tensor, answers: Tensor, classes: Sequence[int | str]) -> Mistakes:
    """Compares a model's mistakes with the original's.

    Each tensor holds a class's index for each example. `classes` names the indices, as far as it goes.
    """

    def name(index: int | Tensor) -> str:
        return str(classes[int(index)] if index < len(classes) else int(index))

    was_right, is_right = original == labels, answers == labels
    examples = torch.bincount(labels)
    before = torch.bincount(labels[was_right], minlength=len(examples))
    after = torch.bincount(labels[is_right], minlength=len(examples))
    shares_lost = (before - after).double() / examples.clamp_min(1)
    worst = [
        index for index in shares_lost.argsort(descending=True, stable=True)[:_MOST_CLASSES] if shares_lost[index] > 0
    ]
    newly_wrong = (was_right & ~is_right).nonzero().flatten().tolist()
    return Mistakes(
        examples=len(labels),
        newly_wrong=len(newly_wrong),
        newly_right=int((is_right & ~was_right).sum()),
        classes=tuple(
            ClassChange(name(each), int(examples[each]), int(before[each]), int(after[each])) for each in worst
        ),
        first=tuple(Mistake(row, name(labels[row]), name(answers[row])) for row in newly_wrong[:_MOST_EXAMPLES]),
    )
