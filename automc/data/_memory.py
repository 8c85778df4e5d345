import psutil

from automc.core import InputError


def require_memory(size: int, advice: str) -> None:
    """Refuse data of `size` bytes that the machine cannot hold, before the kernel kills the process for it."""
    # Splitting the data, and sharing it with the workers, each hold a second copy for a while.
    needed, available = 2 * size, psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"The data needs {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is available. {advice}"
        )
