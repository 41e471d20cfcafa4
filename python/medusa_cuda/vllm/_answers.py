"""The batches whose log-probabilities `medusa capture` compares between a normal start and a restored one.

They go through the worker's own execute and sample calls, built by hand as vLLM's warm-up builds its own, so
vLLM chooses each batch's graph as it does in serving. Every token that goes in is fixed: a sampled one is
never fed back, so a tie between two tokens cannot grow into a large difference.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from medusa_cuda.engines import answers
from medusa_cuda.engines.answers import Answer
from medusa_cuda.engines.patching import wrapped
from medusa_cuda.vllm._graphs import _name

_USUAL_BLOCK_TOKENS = 16
# vLLM's warm-up asks for as many log-probabilities, so the kernels for these counts are compiled already.
_TOP_TOKENS = 5
_TOP_PROMPT_TOKENS = 1


class _Request(NamedTuple):
    tokens: list[int]
    blocks: tuple[list[int], ...]  # its blocks of the KV cache, for each group of layers
    cached: int = 0  # how many of its tokens those blocks hold already


class _Steps:
    """Stands in for vLLM's scheduler. A request lasts for one step, and its blocks keep what it wrote."""

    def __init__(self, worker: Any, most_blocks: int | None) -> None:
        from vllm.v1.worker.extensible_kv_cache import num_committable_kv_blocks

        self._worker = worker
        self._runner = runner = worker.model_runner
        self._most_blocks = min(filter(None, (most_blocks, num_committable_kv_blocks(runner))))
        self._numbers = itertools.count()
        self._running: set[str] = set()

    def tokens(self, length: int) -> list[int]:
        """Each call returns other tokens, so that what an earlier step left in memory is a wrong result."""
        return answers.tokens(next(self._numbers), length, self._runner.model_config.get_vocab_size())

    def requests(self, lengths: Sequence[int], room: int = 0) -> list[_Request]:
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
                requests.append(_Request(self.tokens(length), blocks))
                end = edges[-1]
        ensure_kv_cache_blocks(self._runner, end)
        return requests

    def _schedule(self, requests: Sequence[_Request]) -> Any:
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
                    lora_request=None,
                    mm_features=[],
                )
            )
            step.num_scheduled_tokens[name] = len(request.tokens) - request.cached
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.finished_req_ids, self._running = self._running, set(step.num_scheduled_tokens)
        return step

    def run(self, requests: Sequence[_Request]) -> list[float]:
        """Returns log-probabilities for every row of the batch: of the next fixed token, and the highest."""
        self._worker.execute_model(self._schedule(requests))
        output = self._worker.sample_tokens(None)
        if hasattr(output, "get_output"):
            output = output.get_output()
        torch.accelerator.synchronize()
        if not self._runner.is_last_pp_rank:
            return []
        tables = [output.logprobs, *filter(None, map(output.prompt_logprobs_dict.get, output.req_ids))]
        return [number for table in tables for number in table.logprobs.flatten().tolist()]

    def run_eagerly(self, requests: Sequence[_Request]) -> list[float]:
        from vllm.v1.worker.gpu import model_runner

        def dispatch(original: Any, *arguments: Any, **named: Any) -> Any:
            return original(*arguments, **named | {"need_eager": True})

        with wrapped(model_runner, "dispatch_cg_and_sync_dp", dispatch):
            return self.run(requests)

    @contextlib.contextmanager
    def apart_from_serving(self) -> Iterator[None]:
        """Afterwards the worker has no request, and an extensible KV cache is as small as it was."""
        from vllm.utils import jit_monitor

        runner = self._runner
        cache = runner.extensible_kv_cache
        committed = None if cache is None else cache.num_committed_blocks
        runner.kv_connector.set_disabled(True)
        try:
            # No user waits for these batches, so a kernel that they are the first to compile is no fault.
            with wrapped(jit_monitor, "_handle_jit_event", lambda *_, **__: None):
                yield
        finally:
            self._worker.execute_model(self._schedule([]))
            runner.kv_connector.set_disabled(False)
            torch.accelerator.synchronize()
            if cache is not None:
                cache.commit(committed, shrink=True)
                runner.block_tables.clear_input_block_tables()  # they name blocks that are unmapped now


def prompt_lengths(tokens: int, most_requests: int, longest: int) -> list[int]:
    """Shares `tokens` among at least two prompts, where the limits allow that, and as few as they allow."""
    tokens = min(tokens, most_requests * longest)
    count = min(max(-(-tokens // longest), 2), most_requests, tokens)
    return [tokens // count + (index < tokens % count) for index in range(count)]


def _in_steps(requests: Sequence[_Request], most_tokens: int) -> Iterator[list[_Request]]:
    step: list[_Request] = []
    room = most_tokens
    for request in requests:
        if len(request.tokens) > room:
            yield step
            step, room = [], most_tokens
        step.append(request)
        room -= len(request.tokens)
    yield step


def _decoding(steps: _Steps, runner: Any, graphs: dict[str, Any]) -> Iterator[Answer]:
    """The eager paths, and then each graph for decoding.

    The contexts are computed without graphs, so a faulty graph spoils only its own answer. The first is
    longer than any graph and than a block.
    """
    decoding = {name: batch for name, batch in graphs.items() if batch.uniform_token_count is not None}
    room = max((batch.uniform_token_count for batch in decoding.values()), default=1)
    count = max([2, *(batch.num_reqs for batch in decoding.values())])
    count = min(count, runner.max_num_reqs, runner.max_num_tokens)
    first = 1 + max([_USUAL_BLOCK_TOKENS, *(batch.num_tokens for batch in graphs.values())])
    longest = min(runner.max_model_len - room - 1, runner.max_num_tokens)
    lengths = [min(2 + index % 3 if index else first, longest) for index in range(count)]
    contexts = steps.requests(lengths, room)

    def continued(count: int, length: int) -> list[_Request]:
        return [
            _Request(one.tokens + steps.tokens(length), one.blocks, cached=len(one.tokens))
            for one in contexts[:count]
        ]

    for index, step in enumerate(_in_steps(contexts, runner.max_num_tokens)):
        yield Answer(f"eager/prefill/{index}", steps.run_eagerly(step), is_eager=True)
    yield Answer("eager/decode", steps.run_eagerly(continued(count, 1)), is_eager=True)
    for name, batch in decoding.items():
        yield Answer(name, steps.run(continued(batch.num_reqs, batch.uniform_token_count)))


def _prefilling(steps: _Steps, runner: Any, graphs: dict[str, Any]) -> Iterator[Answer]:
    """Each graph that vLLM chooses by the number of tokens alone."""
    for name, batch in graphs.items():
        if batch.uniform_token_count is None:
            tokens = min(batch.num_tokens, runner.max_num_tokens)
            lengths = prompt_lengths(tokens, runner.max_num_reqs, runner.max_model_len - 1)
            yield Answer(name, steps.run(steps.requests(lengths)))


def batches(worker: Any, most_blocks: int | None) -> Generator[Answer, None, None]:
    """Each graph's answer has the name of its stage.

    `most_blocks` is the size that an extensible KV cache is about to get.
    """
    runner = worker.model_runner
    if runner.is_pooling_model:
        raise NotImplementedError("a pooling model gives no log-probabilities")
    captured = runner.cudagraph_manager._capture_descs.values()
    graphs = {_name(batch): batch for of_one_mode in captured for batch in of_one_mode}
    steps = _Steps(worker, most_blocks)
    with steps.apart_from_serving():
        yield from _decoding(steps, runner, graphs)
        yield from _prefilling(steps, runner, graphs)
