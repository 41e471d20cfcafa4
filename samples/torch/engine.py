"""Profiles memory, holds the cache and decodes. It knows nothing of Medusa or of graphs."""

import argparse
import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

MEMORY_FRACTION = 0.9
SCORED_TOKENS = 8


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began


class CacheMemory:
    """Keys and values for the largest batch. A smaller batch uses the first rows."""

    def __init__(self, model: Any, rows: int, length: int) -> None:
        self.length = length
        shape = (model.layers, 2, rows, model.key_heads, length, model.head_size)
        self.states = torch.empty(shape, dtype=model.dtype, device="cuda")
        self.positions = torch.zeros(model.layers, dtype=torch.long, device="cuda")


class Prediction(NamedTuple):
    tokens: torch.Tensor  # the likeliest next token of each row
    log_probabilities: torch.Tensor  # of that token, and of the vocabulary's first SCORED_TOKENS


class Batch:
    """Decodes one batch size. `step` starts as the eager forward pass, and a graph may take its place."""

    def __init__(self, model: Any, memory: CacheMemory, tokens: torch.Tensor) -> None:
        self.name = f"decode/{len(tokens)}"
        self.step: Callable[[], Prediction] = self.forward
        self._model, self._memory, self._tokens = model, memory, tokens
        self._cache = model.static_cache(memory.states[:, :, : len(tokens)], memory.positions)

    def _predict(self, tokens: torch.Tensor) -> Prediction:
        logits = self._model.logits(tokens, self._cache)[:, -1]
        best, scores = logits.argmax(-1, keepdim=True), logits.log_softmax(-1, dtype=torch.float32)
        return Prediction(best, torch.cat((scores.gather(-1, best), scores[:, :SCORED_TOKENS]), dim=-1))

    def forward(self) -> Prediction:
        return self._predict(self._tokens)

    def prefill(self, prompts: torch.Tensor) -> Prediction:
        self._memory.states[:, :, : len(prompts)].zero_()  # a mask would not hide a NaN
        self._memory.positions.zero_()
        return self._predict(prompts.cuda())

    def generate(self, prompts: torch.Tensor, count: int) -> Any:
        if (needed := prompts.shape[1] + count) > self._memory.length:
            sys.exit(f"decode.py: a request needs {needed} tokens, and the cache holds {self._memory.length}")
        columns = [self.prefill(prompts).tokens]
        for _ in range(count - 1):
            self._tokens.copy_(columns[-1])
            columns.append(self.step().tokens.clone())
        return torch.cat([column.cpu() for column in columns], dim=1).tolist()


class Engine:
    """Making one begins to load the weights."""

    def __init__(self, model: Any, options: argparse.Namespace, stopwatch: Stopwatch) -> None:
        self.model, self.stopwatch = model, stopwatch
        self.settings = {name: getattr(options, name) for name in ("batch_sizes", "prompt_tokens", "context")}
        self.batches: dict[int, Batch] = {}
        self._options = options
        self._rows = max(options.batch_sizes)
        self._loader: Future[None] | None = None
        with stopwatch.timing("structure"):
            model.build()
        if options.async_load:
            self._loader = ThreadPoolExecutor(1).submit(self._load_weights, torch.cuda.Stream())
        else:
            self._load_weights(torch.cuda.current_stream())

    def _load_weights(self, stream: torch.cuda.Stream) -> None:
        with self.stopwatch.timing("weights"), torch.no_grad(), torch.cuda.stream(stream):
            self.model.load_weights()

    def _blank_prompts(self, rows: int) -> torch.Tensor:
        return torch.zeros(rows, self._options.prompt_tokens, dtype=torch.long)

    def fit_cache(self) -> int:
        """Runs the largest prefill, and returns the length of cache that fits beside it."""
        prompts = self._blank_prompts(self._rows)
        memory = CacheMemory(self.model, *prompts.shape)
        Batch(self.model, memory, prompts).prefill(prompts)
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        spare = free - (1 - MEMORY_FRACTION) * total  # the allocator still holds what the prefill needed
        fitting = int(spare * memory.length / memory.states.nbytes)
        if fitting <= memory.length:
            sys.exit(f"decode.py: the GPU has no room for the cache of a batch of {self._rows}")
        return int(min(fitting, self._options.context))

    def allocate(self, cache_length: int) -> None:
        self.cache = CacheMemory(self.model, self._rows, cache_length)
        self.tokens = torch.zeros(self._rows, 1, dtype=torch.long, device="cuda")
        for size in self._options.batch_sizes:
            self.batches[size] = Batch(self.model, self.cache, self.tokens[:size])

    def batches_to_capture(self) -> Iterator[Batch]:
        """The largest comes first, so that the others fit in its pool."""
        for size in sorted(self.batches, reverse=True):
            self.cache.positions.zero_()  # warm-ups advance them
            yield self.batches[size]
            if not self._options.no_prefills:
                with self.stopwatch.timing("prefills"):
                    self.batches[size].prefill(self._blank_prompts(size))

    def fixed_steps(self) -> Iterator[tuple[str, Prediction]]:
        """Runs one prefill of fixed tokens, and then one step of each batch size from where that ended."""
        length = self._options.prompt_tokens
        generator = torch.Generator().manual_seed(0)

        def some_tokens(columns: int) -> torch.Tensor:
            return torch.randint(self.model.vocabulary, (self._rows, columns), generator=generator)

        yield "prefill", self.batches[self._rows].prefill(some_tokens(length))
        for batch in self.batches.values():
            self.cache.positions.fill_(length)
            self.tokens.copy_(some_tokens(1))
            yield batch.name, batch.step()

    def finish_loading(self) -> None:
        if self._loader is not None:
            self._loader.result()
        torch.cuda.synchronize()
