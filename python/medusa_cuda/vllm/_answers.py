"""The batches whose log-probabilities `medusa capture` compares between a normal start and a restored one.

Every token that goes into the model is fixed: a sampled one is never fed back, so a tie between two tokens
cannot grow into a large difference.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from medusa_cuda.engines import plugin
from medusa_cuda.engines.answers import Answer, share
from medusa_cuda.vllm import _adapters
from medusa_cuda.vllm._graphs import name_of
from medusa_cuda.vllm._steps import Request, Steps

_USUAL_BLOCK_TOKENS = 16


def prompt_lengths(tokens: int, most_requests: int, longest: int, least: int = 2) -> list[int]:
    """Shares `tokens` among as few prompts as it can, but at least two and `least` if the limits allow."""
    tokens = min(tokens, most_requests * longest)
    count = min(max(-(-tokens // longest), least, 2), most_requests, tokens)
    return [tokens // count + (index < tokens % count) for index in range(count)]


def _in_steps(requests: Sequence[Request], most_tokens: int) -> Iterator[list[Request]]:
    step: list[Request] = []
    room = most_tokens
    for request in requests:
        if len(request.tokens) > room:
            yield step
            step, room = [], most_tokens
        step.append(request)
        room -= len(request.tokens)
    yield step


def _is_for_decoding(batch: Any) -> bool:
    return batch.uniform_token_count is not None or batch.max_query_len is not None


def _decoding_shape(batch: Any) -> tuple[int, int]:
    """Returns the number of requests and the tokens of each. Some graphs take any number up to a limit."""
    length = batch.uniform_token_count or min(batch.max_query_len, batch.num_tokens)
    return min(batch.num_reqs, batch.num_tokens // length), length


def _decoding(steps: Steps, runner: Any, graphs: dict[str, Any], adapters: list[Any]) -> Iterator[Answer]:
    """The eager paths, and then each graph for decoding.

    The contexts are computed without graphs, so a faulty graph spoils only its own answer. The first is
    longer than any graph and than a block.
    """
    shapes = {name: _decoding_shape(batch) for name, batch in graphs.items() if _is_for_decoding(batch)}
    room = max([runner.decode_query_len, *(length for _, length in shapes.values())])
    count = min(max([2, *(count for count, _ in shapes.values())]), steps.most_requests)
    first = 1 + max([_USUAL_BLOCK_TOKENS, *(batch.num_tokens for batch in graphs.values())])
    longest = min(runner.max_model_len - room - runner.decode_query_len, steps.most_tokens)
    lengths = [min(2 + index % 3 if index else first, longest) for index in range(count)]
    contexts = steps.requests(lengths, room)

    def continued(count: int, length: int, active: int = 0) -> list[Request]:
        requests = [
            Request(one.tokens + steps.tokens(1), one.blocks, cached=len(one.tokens), drafts=length - 1)
            for one in contexts[: min(count, max(1, steps.most_tokens // length))]
        ]
        return _adapters.given_to(requests, adapters, active)

    for index, step in enumerate(_in_steps(contexts, steps.most_tokens)):
        yield Answer(f"eager/prefill/{index}", steps.run_eagerly(step), is_eager=True)
    yield Answer("eager/decode", steps.run_eagerly(continued(count, runner.decode_query_len)), is_eager=True)
    if adapters:
        yield Answer("eager/lora", steps.run_eagerly(continued(count, 1, len(adapters) + 1)), is_eager=True)
    for name, shape in shapes.items():
        yield Answer(name, steps.run(continued(*shape, graphs[name].num_active_loras)))


def _prefilling(steps: Steps, runner: Any, graphs: dict[str, Any], adapters: list[Any]) -> Iterator[Answer]:
    """Each graph that vLLM chooses by the number of tokens alone."""
    longest = runner.max_model_len - runner.decode_query_len
    for name, batch in graphs.items():
        if not _is_for_decoding(batch):
            tokens = min(batch.num_tokens, steps.most_tokens)
            lengths = prompt_lengths(tokens, steps.most_requests, longest, batch.num_active_loras)
            requests = _adapters.given_to(steps.requests(lengths), adapters, batch.num_active_loras)
            yield Answer(name, steps.run(requests))


def _graphs(managers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each graph's batch by the name of its stage. A draft's graphs run after the model's own, so
    they need a batch of their own only if the model has none of their shape."""
    found: dict[Any, tuple[str, Any]] = {}
    for prefix, manager in managers.items():
        for batch in (batch for of_one_mode in manager._capture_descs.values() for batch in of_one_mode):
            key = name_of(batch), batch.uniform_token_count
            found.setdefault(key, (prefix + name_of(batch), batch))
    return dict(found.values())


def batches(
    worker: Any, managers: Mapping[str, Any], most_blocks: int | None
) -> Generator[Answer, None, None]:
    """Each graph's answer has the name of its stage.

    `most_blocks` is the size that an extensible KV cache is about to get.
    """
    runner = worker.model_runner
    if runner.is_pooling_model:
        raise NotImplementedError("a pooling model gives no log-probabilities")
    # All ranks must run the same batches, and only a pipeline's last rank has the draft's graphs.
    graphs = share(_graphs(managers), plugin.gather)[-1]
    steps = Steps(worker, managers.values(), most_blocks)
    with _adapters.loaded(runner) as adapters, steps.apart_from_serving():
        yield from _decoding(steps, runner, graphs, adapters)
        yield from _prefilling(steps, runner, graphs, adapters)
