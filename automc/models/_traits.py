import re

from torch import nn

# Llama, Qwen and T5 each define a norm class of their own, as does much hand-written code.
_NORM_OVER_FEATURES = re.compile(r"layer_?norm|rms_?norm|^_?norm$", re.IGNORECASE)


def is_transformer(model: nn.Module) -> bool:
    """Whether a model has layer norms of any kind, and so trains as transformers do. ConvNeXt counts as one."""
    classes = {base for kind in {type(module) for module in model.modules()} for base in kind.__mro__}
    return any(_NORM_OVER_FEATURES.search(each.__name__) for each in classes)
