"""The command line."""

import argparse

from shapes import SHAPES


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(_count, text.split(","))))


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Decodes greedily with one CUDA graph for each batch size.")
    add = parser.add_argument
    add("--mode", choices=("eager", "graphs", "medusa"), default="medusa", help="how a step is run")
    add("--model", help="a Hugging Face name or folder, in place of random weights")
    add("--shape", choices=SHAPES, default="tiny", help="of the model with random weights")
    add("--plain", action="store_true", help="build that model in plain PyTorch, without transformers")
    add("--async-load", action="store_true", help="copy its weights on another thread, beside the stages")
    add("--seed", type=int, default=0, help="of the random weights and prompts")
    add("--batch-sizes", type=_counts, default=[1, 2, 4], metavar="A,B,...")
    add("--prompt", help="text for --model, in place of random tokens")
    add("--prompt-tokens", type=_count, default=6, help="the length of random prompts and of the profile's")
    add("--max-tokens", type=_count, default=6, help="how many to generate for each prompt")
    add("--context", type=_count, default=32, help="the cache's length, if memory allows")
    add("--no-prefills", action="store_true", help="leave out the eager prefills between the captures")
    add("--cudnn-attention", action="store_true", help="let PyTorch choose cuDNN's attention")
    add("--json", action="store_true", help="print tokens, times and which stages were restored")
    options = parser.parse_args(arguments)
    if options.model and (options.plain or options.async_load or options.shape != "tiny"):
        parser.error("--shape, --plain and --async-load are for random weights, and cannot go with --model")
    if options.prompt is not None and not (options.model and options.prompt):
        parser.error("--prompt needs some text, and the tokenizer of a --model")
    if options.prompt_tokens + options.max_tokens > options.context:
        parser.error("--prompt-tokens and --max-tokens add up to more than --context")
    return options
