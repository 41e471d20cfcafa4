"""Tiny models of real architectures with random weights, and their quantized forms, adapters and drafts."""

import json

from conftest import write_model

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "initializer_range": 0.13,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64}
LATENT = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 1},
    **{"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 64},
    **{"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
}
MAMBA = {
    **{"layers_block_type": ["mamba", "attention"], "head_dim": 64},
    **{"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16},
}
SINKS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "sliding_window": 8}
GROUP = 64  # inputs that share a scale in a model of 4 bits


def generate(folder, model_type, dtype="float16", seed=0, **config):
    """Writes a language model with transformers' own class for `model_type`."""
    import torch
    import transformers

    write_model(folder)  # for its tokenizer
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    transformers.AutoModelForCausalLM.from_config(config).to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def edit(folder, change=None, **config):
    """`change` takes the weights by name, and changes that table."""
    from safetensors.torch import load_file, save_file

    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def _quantize(folder, parts, within="", **settings):
    """`parts` takes a projection's weight, and returns the tensors that take its place.

    Only the projections whose names contain `within` are quantized.
    """

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and within in name]:
            layer = name.removesuffix("weight")
            tensors.update({layer + part: one for part, one in parts(tensors.pop(name)).items()})

    return edit(folder, change, quantization_config=settings)


def _nibbles(rows, columns):
    import torch

    return torch.randint(-(2**31), 2**31, (rows, columns), dtype=torch.int32)


def with_awq(folder):
    def parts(weight):
        outputs, inputs = weight.shape
        return {
            "qweight": _nibbles(inputs, outputs // 8),
            "qzeros": _nibbles(inputs // GROUP, outputs // 8),
            "scales": weight.new_full((inputs // GROUP, outputs), 0.02),
        }

    return _quantize(
        folder, parts, quant_method="awq", bits=4, group_size=GROUP, zero_point=True, version="gemm"
    )


def with_gptq(folder):
    import torch

    def parts(weight):
        outputs, inputs = weight.shape
        return {
            "qweight": _nibbles(inputs // 8, outputs),
            "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
            "scales": weight.new_full((inputs // GROUP, outputs), 0.02),
            "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
        }

    return _quantize(folder, parts, quant_method="gptq", bits=4, group_size=GROUP, sym=True, desc_act=False)


def with_int4_experts(folder):
    """Only the routed experts have 4 bits, in the format of compressed-tensors, as in Kimi-K2.5."""
    import torch

    group = 32

    def parts(weight):
        outputs, inputs = weight.shape
        return {
            "weight_packed": _nibbles(outputs, inputs // 8),
            "weight_scale": (0.02 + torch.rand(outputs, inputs // group) / 50).to(weight.dtype),
            "weight_shape": torch.tensor(weight.shape, dtype=torch.int32),
        }

    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": group}
    return _quantize(
        folder,
        parts,
        within=".experts.",
        quant_method="compressed-tensors",
        format="pack-quantized",
        quantization_status="compressed",
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
        ignore=[
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        ],
    )


def with_mxfp4_experts(folder):
    """As in gpt-oss, 32 of an expert's weights are 16 bytes of FP4 and a scale that is a power of two."""
    import torch

    def change(tensors):
        for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(127 - 6, 127 - 3, blocks, dtype=torch.uint8)

    others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return edit(
        folder, change, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": others}
    )


def with_fp8(folder, **settings):
    """Each block of 128 by 128 weights has a scale, as in DeepSeek's and Qwen's checkpoints."""
    import torch

    def parts(weight):
        scale = weight.abs().max().float() / 448
        blocks = [-(-size // 128) for size in weight.shape]
        return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale_inv": scale.repeat(blocks)}

    return _quantize(
        folder,
        parts,
        quant_method="fp8",
        activation_scheme="dynamic",
        weight_block_size=[128, 128],
        **settings,
    )


def adapter(folder, seed=1, rank=8):
    """Writes a LoRA adapter, as PEFT saves one, for the attention of a model that `generate` wrote."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    width, targets = SHAPE["hidden_size"], ["q_proj", "k_proj", "v_proj", "o_proj"]
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{side}.weight": torch.randn(shape) / 6
        for layer in range(SHAPE["num_hidden_layers"])
        for target in targets
        for side, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"task_type": "CAUSAL_LM"}))
    return folder


def eagle3(folder, target_layers):
    """Writes an EAGLE-3 draft of one layer, which reads the states of those three layers of its target."""
    import torch

    width = SHAPE["hidden_size"]

    def change(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.").replace("layers.0", "midlayer")] = tensors.pop(name)
        for name in "qkv":  # they take the embedding and the hidden state
            tensors[f"midlayer.self_attn.{name}_proj.weight"] = torch.randn(width, 2 * width).half() / 10
        tensors["midlayer.hidden_norm.weight"] = torch.ones(width).half()
        tensors["fc.weight"] = torch.randn(width, 3 * width).half() / 10

    return edit(
        generate(folder, "llama", seed=2, num_hidden_layers=1),
        change,
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=SHAPE["vocab_size"],
        eagle_config={"eagle_aux_hidden_state_layer_ids": target_layers},
    )
