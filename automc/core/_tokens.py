from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tokens:
    """Tokenized texts, with each token's place in its text. Each field has a row for each input of the model."""

    inputs: dict[str, Any]
    offsets: Any
    """The characters at which each token starts and ends. -1 for padding, special tokens and a question's tokens."""
    rows: Any
    """The text that each row is from. A long context has a row for each of its windows."""
