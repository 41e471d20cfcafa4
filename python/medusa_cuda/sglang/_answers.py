"""The answers that `medusa capture` compares: one batch for each size of graph, and one that uses no graph.

The batches go through the scheduler's own event loop, so they use whatever serving does, such as a draft
model. They run before the scheduler tells the server that it is there, so no request can join them.
"""

import array
import contextlib
import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any

import torch

from medusa_cuda.engines import answers, patching
from medusa_cuda.sglang import _batches, _lora, _seams

_EAGER_REQUESTS = 3
_END = "medusa-end"
_CERTAIN = 100.0  # the largest bias that a request may give to a token

Gather = Callable[[Any], list[Any]]  # takes this rank's value, and returns those of all ranks


def _limits(scheduler: Any) -> _batches.Limits:
    allocator = scheduler.tp_worker.model_runner.token_to_kv_pool_allocator
    chunk = scheduler.server_args.resolved_dict()["chunked_prefill_size"]
    is_chunked = chunk is not None and chunk > 0
    return _batches.Limits(
        requests=min(scheduler.max_running_requests, scheduler.max_queued_requests or 1 << 30),
        prompt_tokens=scheduler.max_req_input_len - 1,
        prefill_tokens=min(scheduler.max_prefill_tokens, chunk)
        if is_chunked
        else scheduler.max_prefill_tokens,
        pages=allocator.available_size() // allocator.page_size,
        page_tokens=allocator.page_size,
    )


def _log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Returns that of one fixed token for each row. Each depends on all of its row's logits."""
    rows, vocabulary = logits.shape
    columns = torch.tensor(answers.tokens(0, rows, vocabulary), dtype=torch.int64, device=logits.device)
    return torch.log_softmax(logits.float(), dim=1).gather(1, columns.unsqueeze(1)).flatten()


class _Served(BaseException):
    """Ends the scheduler's event loop. No handler of SGLang's may take it for a fault."""


class _Stepper:
    """Serves one batch of requests at a time, and leaves the scheduler's caches empty after each."""

    def __init__(self, scheduler: Any, gather: Gather) -> None:
        self._scheduler = scheduler
        self._gather = gather
        self._is_pipeline = scheduler.server_args.pp_size > 1
        self._sequence_numbers = itertools.count()
        self._arriving: list[Any] = []
        self._requests: list[Any] = []
        self._numbers: list[torch.Tensor] = []
        self._idle_steps = 0
        self._is_last_step = False

    def _request(self, length: int, decode_steps: int, adapter: str | None) -> Any:
        number = next(self._sequence_numbers)
        *prompt, following = answers.tokens(number, length + 1, self._scheduler.model_config.vocab_size)
        # Each step is made to choose a fixed token, so that noise in one cannot change the input of the next.
        # A speculating server is left to choose, since a draft must be able to be right.
        bias = {str(following): _CERTAIN} if self._scheduler.spec_algorithm.is_none() else None
        sampling = patching.find(_seams.SAMPLING)(
            temperature=0, max_new_tokens=decode_steps + 1, ignore_eos=True, logit_bias=bias
        )
        sampling.normalize(self._scheduler.tokenizer)
        return patching.find(_seams.TOKENIZED)(
            rid=f"medusa-{number}",
            input_ids=array.array("q", prompt),
            sampling_params=sampling,
            lora_id=adapter,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            **dict.fromkeys(
                ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
            ),
        )

    def _receive(self, original: Callable[..., list[Any]], *arguments: Any, **named: Any) -> list[Any]:
        """Each step of SGLang's loops begins with this call. All ranks leave the loop at the same step.

        A pipeline's stages cannot meet between steps. So its first stage decides, and tells the others by a
        request that SGLang passes on and that aborts nothing.
        """
        scheduler = self._scheduler
        if self._is_last_step:
            raise _Served
        if self._is_pipeline and not scheduler.pp_group.is_first_rank:
            received = original(*arguments, **named)
            self._is_last_step = any(getattr(one, "rid", None) == _END for one in received)
            return received
        is_idle = all(scheduler.tp_group.all_gather_object(not self._arriving and scheduler.is_fully_idle()))
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if is_idle and not self._is_pipeline:
            raise _Served
        # By now the last results have gone round all the stages.
        self._is_last_step = self._is_pipeline and self._idle_steps > 2 * scheduler.pp_loop_size
        arriving, self._arriving = self._arriving, []
        return [patching.find(_seams.ABORT)(rid=_END)] if self._is_last_step else arriving

    def _queue(self, original: Callable[..., None], request: Any, *arguments: Any, **named: Any) -> None:
        self._requests.append(request)
        original(request, *arguments, **named)

    def _forward(
        self, original: Callable[..., Any], runner: Any, batch: Any, *more: Any, **named: Any
    ) -> Any:
        """With speculation, the rows that the target verifies depend on what the draft's graphs proposed."""
        tokens = batch.input_ids.clone()
        output = original(runner, batch, *more, **named)
        logits = getattr(output.logits_output, "next_token_logits", None)
        self._numbers.append(_log_probabilities(logits) if isinstance(logits, torch.Tensor) else tokens)
        return output

    def run(self, lengths: Sequence[int], decode_steps: int, adapter: str | None) -> list[float]:
        """Returns a log-probability for each row of each forward pass. Every other request has no adapter."""
        scheduler = self._scheduler
        # A server with one slot for adapters cannot mix them with the base model in a batch.
        is_mixed = adapter is not None and scheduler.tp_worker.model_runner.lora_manager.validate_lora_batch(
            {adapter, None}
        )
        self._arriving = [
            self._request(length, decode_steps, None if is_mixed and row % 2 else adapter)
            for row, length in enumerate(lengths)
        ]
        self._requests, self._numbers, self._is_last_step = [], [], False
        with contextlib.suppress(_Served), contextlib.ExitStack() as undo:
            undo.callback(patching.wrap_seam(_seams.RECEIVE, self._receive))
            undo.callback(patching.wrap_seam(_seams.SEND, lambda *_, **__: None))
            undo.callback(patching.wrap_seam(_seams.FORWARD, self._forward))
            undo.callback(patching.wrap(scheduler, "_add_request_to_queue", self._queue))
            undo.callback(patching.wrap(scheduler, "on_idle", lambda *_: None))
            if self._is_pipeline and hasattr(scheduler, "get_admission_cap"):
                # Micro-batches would be too small for the largest graphs, until a user raises their size.
                most = scheduler.max_running_requests
                undo.callback(patching.wrap(scheduler, "get_admission_cap", lambda _: most))
            scheduler.run_event_loop()
        torch.cuda.synchronize()
        scheduler.flush_cache(empty_cache=False)
        numbers = [float(number) for one in self._numbers for number in one.tolist()]
        if self._is_pipeline:  # only its last stage has logits, and each host judges its own ranks
            numbers = answers.share(numbers, self._gather)[-1]
        unserved = [one for one in self._requests if len(one.output_ids) <= decode_steps]
        if unserved or len(self._requests) < len(lengths):
            raise RuntimeError(
                f"a request was not served: {[one.finished_reason.to_json() for one in unserved[:1]]}"
            )
        return numbers


@contextlib.contextmanager
def _without_graphs(graph_runners: Collection[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for one in graph_runners:
            undo.enter_context(patching.wrapped(one, "can_run_graph", lambda *_, **__: False))
        yield


def of(
    scheduler: Any, prefill: Collection[Any], decode: Collection[Any], gather: Gather
) -> Generator[answers.Answer, None, None]:
    """Takes SGLang's graph runners. Nothing runs until it is iterated. Every rank runs the same batches."""
    limits, stepper = _limits(scheduler), _Stepper(scheduler, gather)

    def batches(adapter: str | None) -> Iterator[answers.Answer]:
        suffix = "" if adapter is None else "/lora"
        # The largest shape and the eager passes come last. They could make up for what a restore left out.
        for size in sorted({size for one in decode for size in one.capture_bs}):
            numbers = stepper.run(_batches.for_decode(size, limits), _batches.DECODE_STEPS, adapter)
            yield answers.Answer(f"decode/{size}{suffix}", numbers)
        for size in sorted({size for one in prefill for size in one.capture_num_tokens}):
            numbers = stepper.run(_batches.for_prefill(size, limits), 0, adapter)
            yield answers.Answer(f"prefill/{size}{suffix}", numbers)

    def eager(adapter: str | None) -> answers.Answer:
        with _without_graphs([*prefill, *decode]):
            numbers = stepper.run(
                _batches.for_decode(_EAGER_REQUESTS, limits), _batches.DECODE_STEPS, adapter
            )
        return answers.Answer("eager" if adapter is None else "eager/lora", numbers, is_eager=True)

    yield from batches(None)
    if scheduler.enable_lora:
        with _lora.adapter(scheduler.tp_worker.model_runner.lora_manager) as adapter:
            yield from batches(adapter)
            yield eager(adapter)
    yield eager(None)
