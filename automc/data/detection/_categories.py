"""Gives each box the label by which the model knows its category."""

from collections.abc import Mapping, Sequence

from automc.core import InputError
from automc.data._examples import Category, Examples
from automc.data.encode._labels import refuse_respellings, some

Labels = dict[Category | int, int]
_BACKGROUND, _UNUSED = "__background__", "N/A"


def number_categories(
    splits: Mapping[str, Examples], classes: Sequence[int | str] | None, outputs: int | None
) -> tuple[Labels, tuple[int | str, ...]]:
    """Each category's label, and each label's name. `outputs` counts a torchvision detector's, with its background."""
    used: dict[Category | int, str] = {}
    for examples in splits.values():
        for annotation in examples.annotations or ():
            for box in annotation.boxes:
                used.setdefault(box.category, annotation.where)
    declared = [category for examples in splits.values() for category in examples.categories]
    known = next((examples.categories for examples in splits.values() if examples.categories), ())
    names = _with_background(classes, outputs) if classes else []
    labels: Labels = {}
    if known and classes:
        places = {str(name): label for label, name in enumerate(names)}
        for category in declared:
            if (label := places.get(category.name, places.get(str(category.id)))) is not None:
                labels[category], names[label] = label, category.name
    elif known:
        own = _by_order(known, outputs, [each for each in known if each in used])
        by_label = {label: category.name for category, label in own.items()}
        names = [by_label.get(label, _UNUSED) for label in range(outputs or len(known))]
        names[0] = _BACKGROUND if outputs else names[0]
        # Files that were exported one by one may number the same categories differently.
        by_name = {category.name: label for category, label in own.items()}
        labels = {each: own.get(each, by_name[each.name]) for each in declared if each.name in by_name}

    lowest, count = (1, outputs) if outputs else (0, len(names) or 2**24)
    for each, where in used.items():
        if isinstance(each, int):
            labels[each] = each
        elif each not in labels:
            advice = "data.classes" if classes else "the first split's; list them all in data.classes"
            raise InputError(f"{where}: the category {each.name!r} is not among {some(names)}, which are {advice}")
        if not lowest <= labels[each] < count:
            why = f"the model's are 1 to {count - 1}, and 0 is the background" if outputs else "it names no output"
            raise InputError(f"{where}: a box has the label {labels[each]}, but {why}")
    return labels, tuple(names)


def _with_background(classes: Sequence[int | str], outputs: int | None) -> list[int | str]:
    if outputs is None or len(classes) == outputs:
        return list(classes)
    if len(classes) != outputs - 1:
        raise InputError(f"data.classes lists {len(classes)}, but the model has {outputs - 1} and the background")
    return [_BACKGROUND, *classes]


def _by_order(known: Sequence[Category], outputs: int | None, used: Sequence[Category]) -> dict[Category, int]:
    refuse_respellings(category.name for category in known if category.id is None)
    if outputs is None or len(known) == outputs - 1:
        return {category: label for label, category in enumerate(known, 1 if outputs else 0)}
    # As for torchvision's weights, whose 91 labels are COCO's ids.
    ids = {category: category.id for category in known if category.id and 0 < category.id < outputs}
    if not ids or not ids.keys() >= set(used):
        raise InputError(
            f"The data has {len(known)} categories ({some(each.name for each in known)}), but the model has "
            f"{outputs - 1} and the background. List the model's, in its order, in data.classes"
        )
    return ids
