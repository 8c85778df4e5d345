"""Search for a faster or smaller version of a PyTorch model. Only the names in `__all__` are public."""

from automc.core import AutomcError, InputError, Metrics

__all__ = ["AutomcError", "InputError", "Metrics"]
