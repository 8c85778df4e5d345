"""Loads a language model's config, tokenizer and text."""

from dataclasses import dataclass
from hashlib import sha256

import torch

from automc.config import Config
from automc.core import InputError, UserObjects
from automc.data.text import Windows, load_windows, spread
from automc.engine.prepare._identity import identity_of
from automc.engine.prepare._inputs import load_reward
from automc.models.language import LanguageCheckpoint, LanguageTokenizer
from automc.reward import Reward
from automc.runtimes.gguf import GgufFormat, gguf_format
from automc.search_spaces import TypeSpace
from automc.store import RunFolder

_USUAL_LENGTH = 512
_SCORED_TOKENS = "data.scored_tokens"
# Every trial is scored in full, so the text that is scored follows the time and the model's size: tokens × MACs, for
# each second. Its states are held in memory, within a bound.
_SCORING_MACS, _FEWEST_SCORED_TOKENS, _MOST_STATES = 1e9, 1024, 2**24


@dataclass(frozen=True)
class LanguageInputs:
    """The user's model, text and reward, loaded and checked."""

    config: Config
    checkpoint: LanguageCheckpoint
    format: GgufFormat
    space: TypeSpace
    text: Windows
    """With only as much validation and test text as is scored."""
    openings: list[list[int]]
    words: torch.Tensor
    reward: Reward | None
    identity: dict[str, str]
    warnings: tuple[str, ...]


def load_language_inputs(config: Config, given: UserObjects = UserObjects()) -> LanguageInputs:
    config, reward = load_reward(config, given)
    checkpoint = LanguageCheckpoint.open(config.model)
    assert config.model and config.space
    layout, settings = checkpoint.layout, checkpoint.config
    tokenizer = LanguageTokenizer(checkpoint.name, config.model.args)
    # llama.cpp's Llama and Qwen attend to the whole text.
    window = getattr(settings, "sliding_window", None) or settings.max_position_embeddings
    longest = min(settings.max_position_embeddings, window)
    if (config.data.max_length or 0) > longest:
        raise InputError(f"data.max_length: this model attends to at most {longest} tokens")
    whole = load_windows(config.data, tokenizer, config.data.max_length or min(_USUAL_LENGTH, longest))
    space, form = TypeSpace.of(layout, config.space), gguf_format(checkpoint.name, settings, layout, tokenizer)

    affordable = max(int(_SCORING_MACS * config.search.time / layout.macs()), _FEWEST_SCORED_TOKENS)
    # A search that is given more time must go on scoring the same text.
    stored = (RunFolder(config.output).identity() or {}).get(_SCORED_TOKENS, "")
    tokens = int(stored) if stored.isdecimal() else min(affordable, _MOST_STATES // layout.width)
    scored, warnings = {}, []
    for name, windows in (("validation", whole.validation), ("test", whole.test)):
        if windows is not None:
            scored[name] = spread(windows, tokens // windows.shape[1])
            if getattr(config.data, name) and len(scored[name]) < len(windows):
                warnings.append(
                    f"The {name} text is scored on {len(scored[name])} evenly spread windows, of {len(windows)}. "
                    "A new search with a longer search.time scores more."
                )
    if window < settings.max_position_embeddings:
        warnings.append(f"llama.cpp ignores this model's sliding window, so it answers otherwise past {window} tokens.")

    weights = sha256((checkpoint.digest() + repr(form.metadata)).encode()).hexdigest()
    identity = identity_of(config, config.model, weights, whole.digest, reward, None) | {_SCORED_TOKENS: str(tokens)}
    return LanguageInputs(
        config=config,
        checkpoint=checkpoint,
        format=form,
        space=space,
        text=Windows(whole.train, scored["validation"], scored.get("test"), whole.digest),
        openings=tokenizer.openings(),
        words=torch.tensor(tokenizer.ordinary_ids()),
        reward=reward,
        identity=identity,
        warnings=tuple(warnings),
    )
