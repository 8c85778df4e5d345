"""Which embedding tables the setting `table_bits` concerns."""

from collections.abc import Collection

from torch import nn

TABLE_BITS = "table_bits"
"""The key of `Policy.settings`."""
FEWEST_TABLE_BITS = 4
# Beside the words, a table of positions saves little, and every text reads it.
_LEAST_SHARE_OF_THE_LARGEST = 0.05
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def packable_tables(model: nn.Module, names: Collection[str]) -> list[str]:
    """The large tables among these modules. One that is also an output layer's weight keeps that layer's codes."""
    others = (module for module in model.modules() if not isinstance(module, _TABLES))
    tied = {weight for module in others for weight in module.parameters(recurse=False)}
    sizes = {
        name: module.weight.numel()
        for name, module in model.named_modules()
        if name in names and isinstance(module, _TABLES) and module.weight not in tied
    }
    return [name for name, size in sizes.items() if size >= _LEAST_SHARE_OF_THE_LARGEST * max(sizes.values())]
