"""vLLM's settings and variables as config. All count, except those that are known to shape no stage."""

from typing import Any

from medusa_cuda.engines import identity, plugin
from medusa_cuda.vllm import _origins

_NAMES_AND_PLACES = """
    instance_id additional_config.*_path
    model_config.model model_config.model_weights model_config.tokenizer* model_config.served_model_name
    model_config.hf_config_path model_config.hf_token model_config.allowed_* model_config.revision
    model_config.generation_config model_config.override_generation_config
    model_config.hf*_config._name_or_path model_config.hf*_config._commit_hash
    model_config.multimodal_config.*_buffer_name model_config.multimodal_config.media_io_kwargs
    load_config.download_dir load_config.use_tqdm_on_load load_config.safetensors_*
    parallel_config.*_ip parallel_config.*_port parallel_config.*_port_list parallel_config.master_addr
    parallel_config.*_timeout_seconds parallel_config.numa_* parallel_config._numa_* parallel_config.ray_*
    parallel_config.placement_group parallel_config.assigned_physical_gpu_ids parallel_config._api_process_*
    compilation_config.*cache_dir compilation_config.debug_dump_path compilation_config.traced_files
    compilation_config.*compilation_time compilation_config.static_*
    observability_config.otlp_traces_endpoint logging_config watchdog_config shutdown_timeout
    profiler_config *_events_config structured_outputs_config reasoning_config
    *_transfer_config.engine_id *_transfer_config.*_ip *_transfer_config.*_port
"""
# Speculative decoding keeps settings of the same kinds for its target and for its draft.
_UNCOMPARED = [
    *_NAMES_AND_PLACES.split(),
    *(f"speculative_config.*_{one}" for one in _NAMES_AND_PLACES.split() if "." in one),
    *("speculative_config.model", "speculative_config.revision", "lora_config.default_mm_loras"),
]
# These decide only what is measured, or which requests the scheduler admits and when.
_METRICS_AND_QUEUES = """
    observability_config.*metrics* observability_config.*_buckets observability_config.collect_*
    observability_config.*_stats observability_config.*_details observability_config.jit_monitor_verbose
    scheduler_config.max_num_queued_* scheduler_config.*kv_loads* scheduler_config.cache_aware_*
    scheduler_config.policy scheduler_config.watermark scheduler_config.stream_interval
    scheduler_config.prefill_schedule_interval scheduler_config.scheduler_reserve_full_isl
"""
# Kubernetes adds the first three for each Service whose name begins with vllm or triton.
_OTHER_VARIABLES = """
    *_PORT *_PORT_* *_SERVICE_HOST
    *_HOST *_IP *_PATH *_DIR *_ROOT *_HOME *_URL *_TIMEOUT *_TIMEOUT_* *_BUFFER_NAME *_WORKSPACE_BASE
    TORCHINDUCTOR_*_CACHE VLLM_ASSETS_CACHE VLLM_MEDIA_CACHE VLLM_*_COMPILE_CACHE VLLM_*_OUTLINES_CACHE
    VLLM_API_KEY VLLM_LOG_* VLLM_*LOGGING* VLLM_*USAGE* VLLM_DO_NOT_TRACK VLLM_PROCESS_NAME_PREFIX
    VLLM_WORKER_MULTIPROC_METHOD VLLM_BUILD_* VLLM_IMAGE_TAG
"""
ENGINE = plugin.Engine(
    name="vLLM",
    package="vllm",
    tested_versions=("0.35.0",),
    variables=("VLLM_*", "TORCHINDUCTOR_*", "TRITON_*", "FLASHINFER_*"),
    irrelevant_variables=_OTHER_VARIABLES.split(),
    origin_of=_origins.of,
    compiler_packages=("vllm.compilation",),
    settings_packages=(
        *("vllm.config", "vllm.envs", "vllm.logger", "vllm.distributed"),
        *("vllm.model_executor.layers.quantization.base_config", "transformers.configuration_utils"),
    ),
)


def of(config: Any) -> plugin.Settings:
    import vllm

    table = {"vLLM": vllm.__version__} | identity.variables(ENGINE.variables, ENGINE.irrelevant_variables)
    table |= {
        package: version for package, version in identity.versions(_origins.PACKAGES).items() if version
    }
    for name in config.__dataclass_fields__:
        table |= identity.settings(name, getattr(config, name), _UNCOMPARED)
    # A quantization's own text may leave out fields, and may list names in the order of a set.
    omitted = (*_METRICS_AND_QUEUES.split(), "quant_config")
    compared = {name: text for name, text in table.items() if not identity.matches(name, omitted)}
    compared |= identity.settings("quant_config", identity.public_fields(config.quant_config))
    secrets = identity.secrets(table, {"hf_token": str(config.model_config.hf_token)})
    return plugin.Settings(compared, table, secrets)
