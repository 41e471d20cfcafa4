"""The KV cache's size. SGLang takes it from the free memory, which differs a little from start to start,
and the graphs hold the cache's addresses."""

import json
from typing import Any

import medusa_cuda.torch as medusa
from medusa_cuda import api

_STAGE = "kv-cache"
# How much of the memory that --mem-fraction-static leaves free the capture's size may take.
_SHARE_OF_RESERVE = 0.02


def settle(configurator: Any, budget: int, reserve: float, *, is_speaker: bool) -> int:
    """Returns the capture's budget if that still fits, and otherwise this start's. All are in bytes."""

    def tokens(size: int) -> int:
        return int(configurator.config_from_budget(size).max_total_num_tokens)

    saved = api.get_condition(_STAGE)
    recorded = budget if saved is None else int(json.loads(saved))
    was, now = (tokens(recorded), tokens(budget)) if recorded != budget else (0, 0)
    if saved is None:
        api.fail_condition("the KV cache's size was not recorded")
    elif was > now and recorded - budget > reserve * _SHARE_OF_RESERVE:
        api.fail_condition(
            f"the KV cache had {was} tokens at capture, and now only {now} fit, "
            "since something else holds more of the GPU's memory"
        )
    settled = int(medusa.value(_STAGE, lambda: budget))
    if settled != budget and was != now and is_speaker:
        api.log(f"the KV cache has {was} tokens, as at capture. A normal start would give it {now}.")
    return settled
