"""What the engine needs of a model, for a published one and for those with random weights."""

import argparse
import dataclasses
import sys
from typing import Any

import plain_llama
import torch
from shapes import SHAPES


class RandomWeights:
    """Stands in for a checkpoint in pinned host memory. Each weight is copied from its own part of it."""

    def __init__(self, shape: Any, seed: int) -> None:
        count = min(16 * shape.hidden_size**2, 1 << 24)
        numbers = torch.randn(count, generator=torch.Generator().manual_seed(seed))
        # At the usual scale attention is nearly even, and the tokens soon repeat.
        scaled = numbers * 2 / shape.hidden_size**0.5
        self._numbers = scaled.to(getattr(torch, shape.dtype)).pin_memory()
        self._ones = torch.ones(shape.hidden_size, dtype=self._numbers.dtype).pin_memory()

    def copy_into(self, module: torch.nn.Module) -> None:
        half, start = len(self._numbers) // 2, 0
        for name, weight in module.named_parameters():
            for part in weight.view(-1).split(half):
                start = (start + 104729) % half  # a prime, so that the parts differ
                part.copy_(self._ones if "norm" in name else self._numbers[start : start + len(part)])


class Model:
    """An unmodified model of transformers. Nothing is on the GPU until `build`."""

    module: Any

    def __init__(self, config: Any, dtype: torch.dtype, description: dict[str, Any]) -> None:
        self.config, self.dtype, self.description = config, dtype, description
        self.vocabulary = config.vocab_size
        self.layers = config.num_hidden_layers
        self.key_heads = config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def static_cache(self, states: torch.Tensor, positions: torch.Tensor) -> Any:
        """One that uses these tensors. It would otherwise allocate its own, in the first forward pass."""
        from transformers import StaticCache

        cache = StaticCache(config=self.config, max_cache_len=states.shape[-2])
        for layer, (keys, values), position in zip(cache.layers, states, positions, strict=True):
            layer.keys, layer.values, layer.cumulative_length = keys, values, position
            layer.dtype, layer.device, layer.is_initialized = keys.dtype, keys.device, True
        return cache

    def logits(self, tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        # The fourth argument is the cache, whose keyword differs between releases.
        return self.module(tokens, None, None, cache, use_cache=True, logits_to_keep=1).logits

    def prompts(self, rows: int, options: argparse.Namespace) -> torch.Tensor:
        generator = torch.Generator().manual_seed(options.seed + rows)
        return torch.randint(self.vocabulary, (rows, options.prompt_tokens), generator=generator)

    def text(self, tokens: list[int]) -> str:
        return " ".join(map(str, tokens))


def _described(config: Any) -> tuple[Any, dict[str, Any]]:
    import transformers

    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    name = f"{kind.__name__} of transformers {transformers.__version__}"
    return kind, {"class": name, "config": config.to_json_string()}


class PublishedModel(Model):
    def __init__(self, name: str) -> None:
        import transformers

        self._name = name
        try:
            config = transformers.AutoConfig.from_pretrained(name)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            sys.exit(f"decode.py: cannot read the model {name}: {error}")
        # A sliding window's cache counts tokens on the host, where a graph cannot advance the count.
        if config.model_type not in ("llama", "qwen2") or getattr(config, "sliding_window", None):
            sys.exit(f"decode.py: {name} is not a Llama or a Qwen2 without sliding windows")
        self._kind, description = _described(config)
        super().__init__(config, config.dtype or torch.float32, description)

    def build(self) -> None:
        self.module = self._kind.from_pretrained(self._name, dtype=self.dtype)

    def load_weights(self) -> None:
        self.module.cuda()

    def prompts(self, rows: int, options: argparse.Namespace) -> torch.Tensor:
        if options.prompt is None:
            return super().prompts(rows, options)
        return self._tokenizer([options.prompt] * rows, return_tensors="pt").input_ids

    def text(self, tokens: list[int]) -> str:
        return repr(self._tokenizer.decode(tokens))


class RandomModel(Model):
    def __init__(self, shape: Any, seed: int) -> None:
        import transformers

        self._weights = RandomWeights(shape, seed)
        config = transformers.AutoConfig.for_model(**dataclasses.asdict(shape))
        self._kind, description = _described(config)
        super().__init__(config, getattr(torch, shape.dtype), description)

    def build(self) -> None:
        with torch.device("meta"):
            self.module = self._kind(self.config).to(self.dtype).eval()
        self.module.to_empty(device="cuda")
        # Its frequencies are computed, not loaded.
        self.module.model.rotary_emb = type(self.module.model.rotary_emb)(self.config).cuda()

    def load_weights(self) -> None:
        self._weights.copy_into(self.module)


class PlainModel(RandomModel):
    """For a machine without transformers."""

    def __init__(self, shape: Any, seed: int) -> None:
        self._weights = RandomWeights(shape, seed)
        description = {"class": "the sample's own Llama in plain PyTorch", "config": shape}
        Model.__init__(self, shape, getattr(torch, shape.dtype), description)

    def build(self) -> None:
        self.module = plain_llama.Llama(self.config)

    def static_cache(self, states: torch.Tensor, positions: torch.Tensor) -> Any:
        return states, positions

    def logits(self, tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        return self.module(tokens, *cache)


def open_model(options: argparse.Namespace) -> Any:
    """Imports the model's code and finds its weights, which is not counted as loading."""
    if options.plain:
        return PlainModel(SHAPES[options.shape], options.seed)
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        sys.exit(f"decode.py: {error}. Install transformers, or pass --plain")
    if options.model:
        return PublishedModel(options.model)
    return RandomModel(SHAPES[options.shape], options.seed)
