"""Decodes greedily with a transformers model, a static cache and one CUDA graph for each batch size.

    python decode.py
    medusa capture -o llama.medusa -- python decode.py
    medusa run llama.medusa -- python decode.py

Every call to Medusa is in `start_with_medusa`. docs/internals/sample-torch.md describes the options.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from engine import Engine, Prediction, Stopwatch
from models import open_model
from options import parse_options
from ordinary_start import start_ordinarily

import medusa_cuda.torch as medusa


def replay(graph: medusa.Graph[Prediction]) -> Prediction:
    graph.replay()
    return graph.outputs


def start_with_medusa(engine: Engine) -> dict[str, bool]:
    """Returns, for each stage, whether it was restored."""
    restored = {"cache-length": True}
    # No stage derives anything from the weights' values or the prompts, so those are left out.
    medusa.configure(engine.settings, model=engine.model.description)
    medusa.track(model=engine.model.module)

    def fit_cache() -> Any:
        restored["cache-length"] = False
        return engine.fit_cache()

    with engine.stopwatch.timing("cache"):
        engine.allocate(medusa.value("cache-length", fit_cache))
    medusa.track(cache=engine.cache, tokens=engine.tokens)
    medusa.scratch(engine.cache, engine.tokens)  # each prefill overwrites what the warm-ups leave there

    pool = torch.cuda.graph_pool_handle()
    for batch in engine.batches_to_capture():
        with engine.stopwatch.timing("graphs"):
            # The global mode would forbid the copies of the thread that loads weights.
            graph = medusa.graph(
                batch.name, batch.forward, warmup=1, pool=pool, capture_error_mode="thread_local"
            )
        batch.step = functools.partial(replay, graph)
        restored[batch.name] = graph.restored

    engine.finish_loading()
    if medusa.begin_answers():  # only in the starts that `medusa capture` compares
        for name, prediction in engine.fixed_steps():
            medusa.answer(name, prediction.log_probabilities, eager=name == "prefill")
    medusa.ready()
    return restored


def serve(engine: Engine, options: argparse.Namespace) -> list[dict[str, Any]]:
    """One batch of each size. The first is then repeated, to show what start-up put off until it."""
    requests = []
    for size in (*options.batch_sizes, options.batch_sizes[0]):
        prompts = engine.model.prompts(size, options)
        began = time.perf_counter()
        tokens = engine.batches[size].generate(prompts, options.max_tokens)
        requests.append(
            {"prompts": prompts.tolist(), "tokens": tokens, "seconds": time.perf_counter() - began}
        )
    return requests


STARTS: dict[str, Callable[[Engine], dict[str, bool]]] = {
    "eager": functools.partial(start_ordinarily, with_graphs=False),
    "graphs": functools.partial(start_ordinarily, with_graphs=True),
    "medusa": start_with_medusa,
}


def main() -> None:
    options = parse_options()
    if not torch.cuda.is_available():
        sys.exit("decode.py: PyTorch finds no GPU")
    # cuDNN compiles an attention kernel for each shape, which would be most of an ordinary start.
    torch.backends.cuda.enable_cudnn_sdp(options.cudnn_attention)
    stopwatch = Stopwatch()
    with torch.no_grad():
        model = open_model(options)
        torch.cuda.synchronize()  # makes the context, which a pre-spawned worker would have
        with stopwatch.timing("loading"):
            engine = Engine(model, options, stopwatch)
            restored = STARTS[options.mode](engine)
        requests = serve(engine, options)

    report = {
        "device": torch.cuda.get_device_name(),
        "pytorch": torch.__version__,
        "model": model.description["class"],
        "cache_length": engine.cache.length,
        "restored": restored,
        "seconds": stopwatch.seconds,
        "requests": requests,
    }
    if options.json:
        print(json.dumps(report))
        return
    print(f"{report['model']} on {report['device']}: loaded in {stopwatch.seconds['loading']:.2f} s")
    print(f"{sum(restored.values())} of {len(restored)} stages restored")
    for request in requests[:-1]:
        print(f"batch of {len(request['tokens'])}: {model.text(request['tokens'][-1])}")


if __name__ == "__main__":
    main()
