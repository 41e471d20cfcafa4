"""Chooses the prompts' lengths for the batches that give answers, within the limits that the user has set."""

from typing import NamedTuple

# The second step reads what the first one wrote, and shows whether a graph can be replayed again.
DECODE_STEPS = 2
# Attention kernels take a sequence in tiles of up to 256 tokens, so one prompt of each batch is longer.
_LONG_PROMPT = 300


class Limits(NamedTuple):
    requests: int  # that can run at once
    prompt_tokens: int  # of one request
    prefill_tokens: int  # of one forward pass
    pages: int  # of the KV cache
    page_tokens: int

    def pages_for(self, tokens: int) -> int:
        """Returns what a request of that length needs. SGLang wants a page to spare when it allocates."""
        return -(-tokens // self.page_tokens) + 1

    def tokens_in(self, pages: int) -> int:
        """Returns the length of the longest request that needs no more than `pages`."""
        return (pages - 1) * self.page_tokens


def for_decode(size: int, limits: Limits) -> list[int]:
    """Returns the lengths of `size` prompts, or of fewer if that many requests cannot run at once."""
    least = limits.pages_for(1 + DECODE_STEPS)
    count = min(size, limits.requests, limits.pages // least)
    spare = limits.pages - count * least
    lengths = []
    for row in range(count):
        wanted = _LONG_PROMPT if row == 0 else 1 + row % 4
        room = limits.tokens_in(least + spare) - DECODE_STEPS
        lengths.append(min(wanted, room, limits.prompt_tokens, limits.prefill_tokens))
        spare -= limits.pages_for(lengths[-1] + DECODE_STEPS) - least
    return lengths


def for_prefill(tokens: int, limits: Limits) -> list[int]:
    """Returns prompts' lengths that add up to `tokens`, or to fewer if one pass cannot take that many."""
    left, pages = min(tokens, limits.prefill_tokens), limits.pages
    lengths: list[int] = []
    while left > 0 and limits.tokens_in(pages) > 0 and len(lengths) < limits.requests:
        lengths.append(min(left, limits.prompt_tokens, limits.tokens_in(pages)))
        left -= lengths[-1]
        pages -= limits.pages_for(lengths[-1])
    return lengths
