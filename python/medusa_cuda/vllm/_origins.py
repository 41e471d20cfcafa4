"""The flag, package or file from which each of vLLM's settings comes."""

from medusa_cuda.engines.causes import Kind, Origin, flag

PACKAGES = ("transformers", "triton", "flashinfer-python")  # they make or choose kernels
# The settings whose flags have other names. Any other flag is named after the last part of its setting.
_FLAGS = {
    "attention_config.backend": "attention_backend",
    "cache_config.cache_dtype": "kv_cache_dtype",
    "lora_config": "enable_lora",
    "lora_config.split_k_reduction": "lora_split_k_reduction",
    "lora_config.target_modules": "lora_target_modules",
    "mamba_config.backend": "mamba_backend",
    "mamba_config.prefill_backend": "mamba_prefill_backend",
    "mamba_config.ssu_algorithm": "mamba_ssu_algorithm",
    "model_config.original_max_model_len": None,
    "model_config.runner_type": "runner",
    "parallel_config.use_ubatching": "enable_dbo",
    "scheduler_config.max_model_len": None,
}
_OF_THE_MODEL = (
    "architecture",
    "is_multimodal_model",
    "is_hybrid",
    "is_attention_free",
    "is_encoder_decoder",
)
# These flags take JSON, whose fields are vLLM's own. Some of the fields also have flags.
_TABLES_WITH_FLAGS = ("compilation_config", "kernel_config", "attention_config")


def of(setting: str) -> Origin | None:
    from vllm.engine.arg_utils import EngineArgs

    flags = EngineArgs.__dataclass_fields__
    group, *parts = setting.split(".")
    if setting in ("vLLM", *PACKAGES):
        return Origin(Kind.PACKAGE, f"the version of {setting}")
    if setting in _FLAGS:
        return None if (renamed := _FLAGS[setting]) is None else flag(renamed)
    if group == "model_config" and len(parts) > 1 and parts[0] in ("hf_config", "hf_text_config"):
        return Origin(Kind.MODEL, f"{'.'.join(parts[1:])} in the model's config.json")
    if group == "model_config" and len(parts) == 1 and parts[0] in _OF_THE_MODEL:
        return Origin(Kind.MODEL, f"the model's {parts[0]}")
    if group in flags and not parts:
        return flag(group)
    if group in flags and not (group in _TABLES_WITH_FLAGS and len(parts) == 1 and parts[0] in flags):
        is_free_form = group not in (*_TABLES_WITH_FLAGS, "speculative_config")
        return Origin(Kind.PART_OF_FLAG, ".".join([flag(group).name, *parts]), is_free_form)
    for place, part in enumerate(parts):
        if part in flags:
            inside = parts[place + 1 :]
            name = ".".join([flag(part).name, *inside])
            return Origin(Kind.PART_OF_FLAG, name, is_free_form=True) if inside else flag(part)
        if part not in ("multimodal_config", "uva", "prefetch"):  # groups of flags within a group
            break
    return None
