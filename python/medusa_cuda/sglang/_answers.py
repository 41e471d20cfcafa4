"""The answers that `medusa capture` compares: one batch for each graph, and one that uses no graph.

The batches go through the scheduler's own model runner, by the functions of SGLang's one-batch benchmark.
They run before the scheduler has a prefix cache or an event loop, so no request can join or reorder them.
Each decode step is given a fixed token, and not the sampled one, so that noise in one step cannot change the
input of the next.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from medusa_cuda.engines import answers, patching
from medusa_cuda.sglang import _batches, _seams

_EAGER_REQUESTS = 3


def _limits(scheduler: Any) -> _batches.Limits:
    allocator = scheduler.tp_worker.model_runner.token_to_kv_pool_allocator
    chunk = scheduler.server_args.resolved_dict()["chunked_prefill_size"]
    is_chunked = chunk is not None and chunk > 0
    return _batches.Limits(
        requests=scheduler.max_running_requests,
        prompt_tokens=scheduler.max_req_input_len,
        prefill_tokens=min(scheduler.max_prefill_tokens, chunk)
        if is_chunked
        else scheduler.max_prefill_tokens,
        pages=allocator.available_size() // allocator.page_size,
        page_tokens=allocator.page_size,
    )


def _log_probabilities(logits: torch.Tensor, tokens: Sequence[int]) -> list[float]:
    """Returns that of one token for each row. Each depends on all of its row's logits."""
    columns = torch.tensor(tokens, device=logits.device).unsqueeze(1)
    return list(torch.log_softmax(logits.float(), dim=1).gather(1, columns).flatten().tolist())


@contextlib.contextmanager
def _without_graphs(runner: Any) -> Iterator[None]:
    graphs = runner.prefill_cuda_graph_runner, runner.decode_cuda_graph_runner
    runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = None
    try:
        yield
    finally:
        runner.prefill_cuda_graph_runner, runner.decode_cuda_graph_runner = graphs


class _Stepper:
    """Runs one batch at a time, and leaves the runner's pools empty after each."""

    def __init__(self, runner: Any, limits: _batches.Limits) -> None:
        self._runner = runner
        self._limits = limits
        self._sequence_numbers = itertools.count()

    def run(self, lengths: Sequence[int], decode_steps: int = 0) -> list[float]:
        """Returns the log-probability of each sequence's next token, after its prompt and after each step."""
        vocabulary = self._runner.model_config.vocab_size
        sequences = [
            answers.tokens(next(self._sequence_numbers), length + decode_steps + 1, vocabulary)
            for length in lengths
        ]
        prompts = [one[:length] for one, length in zip(sequences, lengths, strict=True)]
        following = [
            [one[length + step] for one, length in zip(sequences, lengths, strict=True)]
            for step in range(decode_steps + 1)
        ]
        # Serving uses this stream too, so it can reuse what these passes allocate.
        with torch.cuda.stream(self._runner.forward_stream):
            try:
                batch, numbers = self._prefill(prompts, following[0])
                for given, expected in itertools.pairwise(following):
                    tokens = torch.tensor(given, device=self._runner.device)
                    _, logits = patching.find(_seams.DECODE)(tokens, batch, self._runner)
                    numbers += _log_probabilities(logits, expected)
            finally:
                self._clear()
        return numbers

    def _prefill(self, prompts: list[list[int]], expected: Sequence[int]) -> tuple[Any, list[float]]:
        requests = patching.find(_seams.MAKE_REQUESTS)(
            len(prompts), input_len=None, custom_inputs=prompts, output_len=_batches.DECODE_STEPS + 1
        )
        whole, numbers = None, []
        for rows in _batches.passes([len(one) for one in prompts], self._limits):
            _, logits, batch = patching.find(_seams.PREFILL)(requests[rows], self._runner)
            numbers += _log_probabilities(logits, expected[rows])
            if whole is None:
                whole = batch
            else:
                whole.merge_batch(batch)
        return whole, numbers

    def _clear(self) -> None:
        self._runner.req_to_token_pool.clear()
        self._runner.token_to_kv_pool_allocator.clear()
        # The scheduler would take an event left here for that of its own first batch, and wait too little.
        self._runner.shared_read_done_event = None
        torch.cuda.synchronize()


def of(scheduler: Any) -> Generator[answers.Answer, None, None]:
    """Runs nothing until it is iterated. Every rank runs the same batches."""
    runner, limits = scheduler.tp_worker.model_runner, _limits(scheduler)
    stepper = _Stepper(runner, limits)
    torch.cuda.synchronize()
    # The largest shape and the eager passes come last. They could make up for what a restore had left out.
    for size in sorted(getattr(runner.decode_cuda_graph_runner, "capture_bs", ())):
        numbers = stepper.run(_batches.for_decode(size, limits), _batches.DECODE_STEPS)
        yield answers.Answer(f"decode/{size}", numbers)
    for size in sorted(getattr(runner.prefill_cuda_graph_runner, "capture_num_tokens", ())):
        yield answers.Answer(f"prefill/{size}", stepper.run(_batches.for_prefill(size, limits)))
    with _without_graphs(runner):
        numbers = stepper.run(_batches.for_decode(_EAGER_REQUESTS, limits), _batches.DECODE_STEPS)
    yield answers.Answer("eager", numbers, is_eager=True)
