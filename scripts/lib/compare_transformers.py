"""compare_transformers.py MODEL_FOLDER REPORT.json PROMPT...

Fails unless transformers tokenizes each prompt as the report of `medusa-sample-llm --json` has
it, and then makes the same greedy choices.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def encode(tokenizer: transformers.PreTrainedTokenizerBase, prompt: str) -> list[int]:
    """Makes a conversation of the prompt whenever scripts/demo does."""
    if "<|im_start|>" not in tokenizer.get_vocab():
        return list(tokenizer.encode(prompt))
    conversation = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return list(tokenizer.encode(conversation, add_special_tokens=False))


def greedy_choices(model: torch.nn.Module, prompt: list[int], tokens: list[int]) -> list[int]:
    """The best token after each prefix. They all equal `tokens` only if greedy decoding gives those."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0]
    return list(logits[len(prompt) - 1 :].argmax(-1).tolist())


def main() -> None:
    folder, report, *prompts = sys.argv[1:]
    completions = json.loads(Path(report).read_text(encoding="utf-8"))["completions"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, ours in zip(prompts, completions, strict=True):
        theirs = encode(tokenizer, prompt)
        if theirs != ours["prompt_tokens"]:
            sys.exit(f"error: transformers encodes {prompt!r} as {theirs}, not {ours['prompt_tokens']}")
        theirs = greedy_choices(model, theirs, ours["tokens"])
        if theirs != ours["tokens"]:
            sys.exit(f"error: after {prompt!r} transformers chooses {theirs}, not {ours['tokens']}")
        print(f"{prompt!r}: {len(ours['prompt_tokens'])} prompt tokens and {len(theirs)} greedy tokens agree")
    print(f"The engine agrees with transformers {transformers.__version__}.")


if __name__ == "__main__":
    main()
