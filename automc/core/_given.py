from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class UserObjects:
    """Python objects that take the place of the config's, as yet unchecked."""

    model: Any = None
    data: Any = None
    reward: Any = None
    task: Any = None
