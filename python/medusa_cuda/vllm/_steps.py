"""Runs batches through a worker's own execute and sample calls.

They are built by hand, as vLLM's warm-up builds its own, and vLLM chooses their graphs as in serving.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from medusa_cuda.engines import answers, plugin
from medusa_cuda.engines.patching import wrapped

# vLLM's warm-up asks for as many log-probabilities, so the kernels for these counts are compiled already.
_TOP_TOKENS = 5
_TOP_PROMPT_TOKENS = 1


class Request(NamedTuple):
    tokens: list[int]
    blocks: tuple[list[int], ...]  # its blocks of the KV cache, for each group of layers
    cached: int = 0  # how many of its tokens those blocks hold already
    drafts: int = 0  # how many drafted tokens follow its last one, to be verified
    adapter: Any = None


class Steps:
    """Stands in for vLLM's scheduler. A request lasts for one step, and its blocks keep what it wrote."""

    def __init__(self, worker: Any, managers: Collection[Any], most_blocks: int | None) -> None:
        from vllm.v1.worker.extensible_kv_cache import num_committable_kv_blocks

        self._worker = worker
        self._managers = managers
        self._runner = runner = worker.model_runner
        own_blocks = min(filter(None, (most_blocks, num_committable_kv_blocks(runner))))
        self._most_blocks = min(answers.share(own_blocks, plugin.gather))
        self._numbers = itertools.count()
        self._running: set[str] = set()
        # A draft may add tokens to each request, for which the scheduler leaves room.
        slots = getattr(runner.speculative_config, "max_num_new_slots_for_drafting", 0)
        self.most_requests = max(1, min(runner.max_num_reqs, runner.max_num_tokens // (1 + slots)))
        self.most_tokens = max(1, runner.max_num_tokens - slots * self.most_requests)

    def tokens(self, length: int) -> list[int]:
        """Each call returns other tokens, so that what an earlier step left in memory is a wrong result."""
        return answers.tokens(next(self._numbers), length, self._runner.model_config.get_vocab_size())

    def requests(self, lengths: Sequence[int], room: int = 0) -> list[Request]:
        """Returns as many as the KV cache holds, each with blocks for `room` more tokens.

        They take over the blocks of the previous call's requests.
        """
        from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks
        from vllm.v1.worker.gpu.warmup import _warmup_block_counter

        count = _warmup_block_counter(self._runner)
        groups = self._runner.kv_cache_config.kv_cache_groups
        requests, end = [], 1  # block 0 is vLLM's null block
        for length in lengths:
            edges = list(itertools.accumulate((count(length + room, one) for one in groups), initial=end))
            if edges[-1] <= self._most_blocks:
                blocks = tuple(list(range(*pair)) for pair in itertools.pairwise(edges))
                requests.append(Request(self.tokens(length), blocks))
                end = edges[-1]
        if not requests:
            raise MemoryError(
                f"no request fits in the {self._most_blocks} KV cache blocks that warm-ups may use"
            )
        ensure_kv_cache_blocks(self._runner, end)
        return requests

    def _schedule(self, requests: Sequence[Request]) -> Any:
        from vllm import SamplingParams
        from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

        step = SchedulerOutput.make_empty()
        for request in requests:
            name = f"_medusa_{next(self._numbers)}_"
            sampling = SamplingParams(
                max_tokens=1,
                temperature=0.0,
                seed=0,
                logprobs=_TOP_TOKENS,
                prompt_logprobs=None if request.cached else _TOP_PROMPT_TOKENS,
                watermarking=False,
            )
            step.scheduled_new_reqs.append(
                NewRequestData(
                    req_id=name,
                    prompt_token_ids=request.tokens,
                    prefill_token_ids=request.tokens,
                    num_computed_tokens=request.cached,
                    block_ids=request.blocks,
                    sampling_params=sampling,
                    pooling_params=None,
                    lora_request=request.adapter,
                    mm_features=[],
                )
            )
            step.num_scheduled_tokens[name] = len(request.tokens) - request.cached + request.drafts
            if request.drafts:
                step.scheduled_spec_decode_tokens[name] = [-1] * request.drafts
        step.num_spec_tokens_to_schedule = self._runner.vllm_config.num_scheduled_spec_tokens
        if self._runner.kv_block_zeroer is not None:  # a block may have held another kind of layer's state
            new = (one.blocks for one in requests if not one.cached)
            step.new_block_ids_to_zero = [block for groups in new for group in groups for block in group]
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.finished_req_ids, self._running = self._running, set(step.num_scheduled_tokens)
        return step

    def run(self, requests: Sequence[Request]) -> list[float]:
        """Returns log-probabilities for every row of the batch: of the next fixed token, and the highest.

        With speculative decoding, the tokens that the draft proposes come after them.
        """
        from vllm.distributed import get_pp_group

        self._worker.execute_model(self._schedule(requests))
        with self._noting_logits(requests) as verified:
            output = self._worker.sample_tokens(None)
        if hasattr(output, "get_output"):
            output = output.get_output()
        torch.accelerator.synchronize()
        # All ranks of a pipeline give its last one's numbers, since each host judges its own ranks.
        pipeline = get_pp_group()
        numbers = self._numbers_in(output, verified) if pipeline.is_last_rank else None
        return list(pipeline.broadcast_object(numbers, src=pipeline.world_size - 1))

    def _numbers_in(self, output: Any, verified: list[float]) -> list[float]:
        tables = [output.logprobs, *filter(None, map(output.prompt_logprobs_dict.get, output.req_ids))]
        numbers = verified or [number for table in tables for number in table.logprobs.flatten().tolist()]
        if self._runner.speculator is not None:
            states = self._runner.req_states
            for name in output.req_ids:
                numbers += states.draft_tokens[states.req_id_to_index[name]].tolist()
        return numbers

    @contextlib.contextmanager
    def _noting_logits(self, requests: Sequence[Request]) -> Iterator[list[float]]:
        """vLLM gives no log-probabilities for the rows after a rejected draft, so this takes them itself."""
        highest: list[float] = []

        def compute_logits(original: Any, *arguments: Any, **named: Any) -> Any:
            logits = original(*arguments, **named)
            rows = torch.log_softmax(logits.float().cpu(), -1)
            highest.extend(rows.topk(_TOP_TOKENS).values.flatten().tolist())
            return logits

        with contextlib.ExitStack() as stack:
            if any(request.drafts for request in requests):
                stack.enter_context(wrapped(self._runner.model, "compute_logits", compute_logits))
            yield highest

    def run_eagerly(self, requests: Sequence[Request]) -> list[float]:
        for manager in self._managers:
            manager._graphs_captured = False
        try:
            return self.run(requests)
        finally:
            for manager in self._managers:
                manager._graphs_captured = True

    @contextlib.contextmanager
    def apart_from_serving(self) -> Iterator[None]:
        """Afterwards the worker has no request, and an extensible KV cache is as small as it was."""
        from vllm.utils import jit_monitor
        from vllm.v1.worker.gpu.warmup import _fixed_draft_counts

        runner = self._runner
        cache = runner.extensible_kv_cache
        committed = None if cache is None else cache.num_committed_blocks
        runner.kv_connector.set_disabled(True)
        try:
            # No user waits for these batches, so a kernel that they are the first to compile is no fault.
            with (
                wrapped(jit_monitor, "_handle_jit_event", lambda *_, **__: None),
                _fixed_draft_counts(runner),
            ):
                yield
        finally:
            self._worker.execute_model(self._schedule([]))
            runner.kv_connector.set_disabled(False)
            torch.accelerator.synchronize()
            if cache is not None:
                cache.commit(committed, shrink=True)
                for table in runner.block_tables.input_block_tables:  # they name blocks that are unmapped now
                    table.zero_()
