"""Which starts the plugin takes part in. The tables hold shell patterns.

A feature is refused if the plugin cannot restore it, or if capture's comparison would not see a fault in it.
Anything else that has not been run is admitted by the answers of its own capture.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from medusa_cuda.engines import admission, gate, identity, patching
from medusa_cuda.engines.identity import matches
from medusa_cuda.sglang import _seams

# These shape no stage, so they are not config either.
IRRELEVANT_SETTINGS = (
    *("host", "port", "*_port", "dist_init_addr", "*_timeout", "fastapi_root_path", "*http2*", "*ssl_*"),
    *("model_path", "revision", "download_dir", "file_storage_path", "crash_dump_folder", "model_checksum"),
    *("base_gpu_id", "gpu_id_step", "numa_node", "random_seed", "sleep_on_idle", "gc_*", "weight_loader_*"),
    *("*api_key", "served_model_name", "weight_version", "*_template*", "*_parser", "constrained_json_*"),
    *("*tokenizer_*", "*sampling_params", "sampling_defaults", "stream_*", "allow_auto_truncate"),
    *("skip_server_warmup", "warmups", "enable_cache_report", "max_queued_requests", "schedule_policy"),
    *("log_*", "decode_log_interval", "uvicorn_*", "enable_metrics*", "extra_metric_labels", "*bucket*"),
    *("enable_trace", "trace_modules", "otlp_*"),
)
IRRELEVANT_VARIABLES = (
    *("*_IP", "*_HOST", "*_PORT", "*_PORT_*", "*_TIMEOUT", "*_API_KEY", "SGLANG_RUN_ID"),
    *("*_CACHE_DIR", "*_PROFILER_DIR", "*_COREDUMP_DIR", "SGLANG_LOG_*"),
    *("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", "SGLANG_PLUGINS", "SGLANG_DISABLED_MODEL_ARCHS"),
    *("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"),
)

# These need no answers. The lists are frozen, since an archive's answers prove anything else.
_KNOWN_SETTINGS = (
    *("device", "dtype", "context_length", "json_model_override_args", "trust_remote_code", "page_size"),
    *("mem_fraction_static", "max_total_tokens", "max_running_requests", "max_prefill_tokens"),
    *("chunked_prefill_size", "schedule_conservativeness", "disable_overlap_schedule", "disable_radix_cache"),
    *("*attention_backend", "triton_attention_*", "sampling_backend", "grammar_backend"),
    *("cuda_graph_config", "cuda_graph_backend_*", "cuda_graph_*bs_*", "disable_*cuda_graph*"),
    *("tp_size", "disable_custom_all_reduce", "enable_p2p_check", "enable_cudagraph_gc"),
)
_KNOWN_VARIABLES = ("SGLANG_FORCE_FUSED_OP_BACKEND", "SGLANG_*CUSTOM_ALL_REDUCE_V2*")
_GIVEN_VARIABLES = "MEDUSA_SGLANG_GIVEN_VARIABLES"  # for the processes that the launcher starts
_TESTED_MODELS = ("LlamaForCausalLM", "Qwen3ForCausalLM")
_TESTED_ATTENTION = ("triton",)

# With one of these, capture's answers would leave out a part of serving. They need MEDUSA_TRY_UNTESTED.
_BEYOND_ANSWERS = {
    "answers do not use an encoder on another server": ("encoder_*", "language_only"),
    "answers are log-probabilities": ("is_embedding", "*return_*", "*hidden_state*", "dllm_*", "enable_mis"),
    "answers do not sample as requests do": ("*watermark", "watermark_*", "enable_custom_logit_processor"),
    "answers move nothing off the GPU": (
        *("*offload*", "hicache_*", "*hierarchical*", "*hisparse*", "*lmcache*", "*flexkv*", "*linker*"),
        *("*paged_experts*", "kt_*", "*engram*", "enable_unified_memory"),
    ),
    "weights change after the answers": ("*eplb*", "*weights_cpu_backup", "checkpoint_*", "rl_*"),
    "answers are too short to be shared out among ranks as contexts are": ("*cp_*", "*_cp"),
    "answers do not overlap batches or fetch other ranks' weights": ("*batch_overlap", "*dwdp_*"),
    "its ranks change": ("ep_join_*", "max_ep_size", "elastic_ep_*"),
    "ranks could wait for each other": ("*mscclpp",),
}

# These cannot work, so they are not tried on request either.
_UNSUPPORTED = {
    "disaggregation_mode": "its warm-up takes another path",
    "elastic_ep_backend": "its ranks change",
    "enable_memory_saver": "it places device memory itself",
    "cuda_graph_persistence": "it saves graphs itself",
    "enable_profile_cuda_graph": "a restore has no capture to profile",
    "startup_weight_load_mode": "it captures before the weights are loaded",
}
_UNSUPPORTED_VARIABLES = {"SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": "it sizes the KV cache after the graphs"}
_KNOWN_COMMUNICATORS = ("PyNcclCommunicator", _seams.ALL_REDUCE)
# Graphs leave nothing on the host with these, or the plugin restores it. Answers prove them.
_PROVABLE_COMMUNICATORS = (_seams.FIRST_ALL_REDUCE, "TorchSymmMemCommunicator")


def note_variables() -> None:
    """In each process, as the plugin loads. The launcher goes on to set more of them, for this GPU."""
    os.environ.setdefault(_GIVEN_VARIABLES, " ".join(identity.variables(["SGLANG_*"])))


def _given_settings(arguments: Any) -> Iterator[str]:
    """The record keeps what the user gave. What SGLang derives from that is stored apart."""
    kind = type(arguments)
    defaults = kind(model_path=arguments.model_path)
    for field in patching.find(_seams.FIELDS)(kind):
        if not field.name.startswith("_") and getattr(arguments, field.name) != getattr(defaults, field.name):
            yield field.name


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def communicators() -> list[Any]:
    """Those in use, of all of this rank's groups."""
    groups = filter(None, (reference() for reference in patching.find(_seams.GROUPS).values()))
    members = (one for group in groups for name, one in vars(group).items() if name.endswith("_comm"))
    # PyNccl is enabled only while graphs are captured.
    return [
        one
        for one in members
        if one is not None and (not getattr(one, "disabled", False) or getattr(one, "available", False))
    ]


def all_reduces() -> list[Any]:
    """Under capture, each call that reads its peers' inputs takes the next row of a table of pointers, and
    notes its input. After the last graph, SGLang exchanges those inputs and fills the rows."""
    return [one for one in communicators() if type(one).__name__ == _seams.ALL_REDUCE]


def pointer_tables() -> list[Any]:
    """Returns the table of each `CustomAllreduce`, whose list of inputs is in C++."""
    from medusa_cuda.engines import pointer_table

    found = [one for one in communicators() if type(one).__name__ == _seams.FIRST_ALL_REDUCE]
    return [
        pointer_table.Table(
            one, patching.find(_seams.FIRST_ALL_REDUCE_OPERATORS), f"all-reduce table {number}"
        )
        for number, one in enumerate(found)
    ]


def exchange_beyond_nccl(arguments: Any) -> str | None:
    """Returns the library through which experts exchange tokens, unless that is NCCL."""
    settings = arguments.resolved_dict()
    backends = (settings.get(name) for name in ("moe_a2a_backend", "speculative_moe_a2a_backend"))
    return next((str(one) for one in backends if one not in (None, "none")), None)


def has_ranks_apart(arguments: Any) -> bool:
    """Returns whether a request can finish on some ranks without finishing on all in the same step."""
    settings = arguments.resolved_dict()
    return any((settings.get(name) or 1) > 1 for name in ("dp_size", "attn_dp_size", "pp_size"))


def _why_not(what: str, setting: str) -> str | None:
    cause = next((cause for cause, patterns in _BEYOND_ANSWERS.items() if matches(setting, patterns)), None)
    return admission.untested(what) if cause is None else gate.unprovable(what, cause)


def why_not_settings(arguments: Any) -> str | None:
    """Call it before the model loads."""
    given = list(_given_settings(arguments))
    declared = patching.find(_seams.VARIABLES)
    variables = [name for name in os.environ[_GIVEN_VARIABLES].split() if hasattr(declared, name)]
    for name in given:
        if name in _UNSUPPORTED:
            return f"{_flag(name)} is not supported, since {_UNSUPPORTED[name]}"
    for name in variables:
        if name in _UNSUPPORTED_VARIABLES and getattr(declared, name).get():
            return f"{name} is not supported, since {_UNSUPPORTED_VARIABLES[name]}"
    for one in communicators():
        if one in all_reduces() and not all(hasattr(one, name) for name in _seams.ALL_REDUCE_ATTRIBUTES):
            return (
                "this version's custom all-reduce is not supported. --disable-custom-all-reduce selects NCCL"
            )
        if type(one).__name__ not in _KNOWN_COMMUNICATORS + _PROVABLE_COMMUNICATORS:
            return f"its communicator {type(one).__name__} is not supported"
    kinds = sorted({type(one).__name__ for one in communicators()} - set(_KNOWN_COMMUNICATORS))
    flags = [name for name in given if not matches(name, IRRELEVANT_SETTINGS + _KNOWN_SETTINGS)]
    others = [name for name in variables if not matches(name, IRRELEVANT_VARIABLES + _KNOWN_VARIABLES)]
    reasons = [_why_not(_flag(name), name) for name in flags]
    reasons += (admission.untested(f"communicator {kind}") for kind in kinds)
    reasons += (_why_not(name, name.removeprefix("SGLANG_").lower()) for name in others)
    return next(filter(None, reasons), None)


def _untested_in(runner: Any) -> Iterator[str]:
    if (model := type(runner.model).__name__) not in _TESTED_MODELS:
        yield f"model {model}"
    if runner.model_config.quantization is not None:
        yield f"quantization {runner.model_config.quantization}"
    resolved = runner.server_args.resolved_dict()
    for phase in ("prefill", "decode"):
        backend = resolved[f"{phase}_attention_backend"] or resolved["attention_backend"]
        if backend not in _TESTED_ATTENTION:
            yield f"attention backend {backend}"
    if resolved["cuda_graph_config"]["prefill"]["backend"] == "full":
        yield "--cuda-graph-backend-prefill full"


def why_not_model(runner: Any, drafts: Iterable[Any]) -> str | None:
    """Once the models have loaded, and SGLang has chosen what the user left open."""
    reasons = list(map(admission.untested, _untested_in(runner)))
    reasons += (admission.untested(f"draft model {type(one.model).__name__}") for one in drafts)
    if not runner.is_generation:
        reasons.append(gate.unprovable("an embedding model", "answers are log-probabilities"))
    return next(filter(None, reasons), None)
