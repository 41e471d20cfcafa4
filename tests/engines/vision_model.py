"""A tiny Qwen3.5 with random weights. It takes images, mixes linear and full attention, has experts, and
brings its own draft layer for multi-token prediction (MTP)."""

import base64
import io
import json

from models import EXPERTS, SHAPE, edit

_SPECIAL = {"vision_start": 252, "vision_end": 253, "image_pad": 254, "video_pad": 255}
_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endfor %}:"
)
_PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
_SIDE = 16  # of an image in pixels, which makes four tokens


def _write_processor(folder):
    """Qwen's tokenizer works on bytes, and nearly all of them are tokens here."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = ["<|endoftext|>", *(f"<|{name}|>" for name in _SPECIAL)]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet())[: -len(special)], *special]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": special[0]}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    shared = _PATCHES | {"merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    for file, kind, frames in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"}, 1),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}, 2),
    ):
        size = {"shortest_edge": 64, "longest_edge": frames * _SIDE**2}
        (folder / file).write_text(json.dumps(shared | kind | {"size": size}))


def _add_draft(tensors):
    import torch

    width, layer = SHAPE["hidden_size"], "model.language_model.layers.1."
    for name in [name for name in tensors if name.startswith(layer)]:
        tensors[name.replace(layer, "mtp.layers.0.")] = tensors[name].flip(0)
    tensors["mtp.fc.weight"] = (torch.randn(width, 2 * width) / 10).bfloat16()
    for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        tensors[f"mtp.{name}.weight"] = torch.zeros(width).bfloat16()


def write(folder):
    import torch
    import transformers

    folder.mkdir()
    _write_processor(folder)
    rope = {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25}
    text = SHAPE | EXPERTS
    text |= {"shared_expert_intermediate_size": 64, "mtp_num_hidden_layers": 1}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text |= {"rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
    vision = _PATCHES | {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    vision |= {
        "out_hidden_size": SHAPE["hidden_size"],
        "num_position_embeddings": 16,
        "initializer_range": 0.13,
    }
    tokens = {f"{name.removesuffix('_pad')}_token_id": number for name, number in _SPECIAL.items()}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision, **tokens)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    return edit(folder, _add_draft)


def ask(client):
    """Returns the tokens and log-probabilities that follow each of two images."""
    import numpy
    from PIL import Image

    answers = []
    for seed in range(2):
        file = io.BytesIO()
        pixels = numpy.random.default_rng(seed).integers(0, 256, (_SIDE, _SIDE, 3), numpy.uint8)
        Image.fromarray(pixels).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "ignore_eos": True}
        reply = client.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": content}], **options
        )
        answers.append([(one["token"], one["logprob"]) for one in reply["choices"][0]["logprobs"]["content"]])
    return answers
