"""Text that the model writes itself, which stands for all that the user's text leaves out.

As in LLM-QAT (Liu et al., 2023), each text starts from a random token. Here every later token is sampled too.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import TABLE
from automc.models.language._decoder import Decoder, KeysAndValues, run_block


@torch.no_grad()
def sample_text(
    decoder: Decoder, openings: Sequence[Sequence[int]], words: Tensor, count: int, length: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The tokens of `count` texts, and the head's input at each. Each has one of `openings`, then one of `words`."""
    layout, device, random = decoder.layout, decoder.device, torch.Generator().manual_seed(seed)
    tokens = torch.full((count, length + 1), -1)
    for row, word in enumerate(words[torch.randint(len(words), (count,), generator=random)].tolist()):
        given = [*openings[row % len(openings)], word][:length]
        tokens[row, : len(given)] = torch.tensor(given)
    tokens, draws = tokens.to(device), torch.rand(length, count, 1, generator=random).to(device)

    blocks, head = [decoder.block(index) for index in range(layout.blocks)], decoder.head()
    table = decoder.weights(f"{TABLE}.weight").to(device)
    room = count, layout.key_heads, length, layout.head_size
    caches = [KeysAndValues(head.new_empty(room), head.new_empty(room)) for _ in blocks]
    states = []
    for position in range(length):
        stream = table[tokens[:, position, None]].float()
        for weights, cache in zip(blocks, caches, strict=True):
            stream = run_block(layout, stream, weights, cache=cache, position=position)
        states.append(decoder.normalise(stream[:, 0]))
        cumulative = F.linear(states[-1].to(head.dtype), head).float().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(cumulative, draws[position] * cumulative[:, -1:])[:, 0]
        tokens[:, position + 1] = torch.where(tokens[:, position + 1] < 0, drawn, tokens[:, position + 1])
    return tokens[:, :length].cpu(), torch.stack(states, 1)
