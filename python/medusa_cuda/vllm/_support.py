"""What the plugin relies on in vLLM, and which of its features may be restored.

A feature is refused if the plugin cannot restore it, or if capture's comparison would not see a fault in it.
Anything else that has not been run is admitted by the answers of its own capture.
"""

from collections.abc import Iterator
from typing import Any

from medusa_cuda.engines import admission, gate

REQUEST = "vllm.v1.engine.output_processor:OutputProcessor.add_request"
OUTPUT = "vllm.v1.engine.output_processor:OutputProcessor.process_outputs"
FRONT_SEAMS: dict[str, tuple[str, ...]] = {
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": (),
    REQUEST: (),
    OUTPUT: ("engine_core_outputs",),
}
_ALL_REDUCE = "vllm.distributed.device_communicators.custom_all_reduce:CustomAllreduce"
LOAD_ARTIFACTS = "vllm.compilation.caching:StandaloneCompiledArtifacts.load_all"
BACKEND = "vllm.compilation.backends:VllmBackend.__call__"
COMPILER_FACTORS = "vllm.compilation.compiler_interface:get_inductor_factors"
IS_COMPILED = "vllm.v1.worker.gpu.cudagraph_utils:has_compiled_submodule"
LOAD_FUNCTION = "vllm.compilation.decorators:_try_load_aot_compiled_fn"
MEASURE = "vllm.v1.worker.gpu_worker:memory_profiling"
RUN_PIECE = "vllm.compilation.piecewise_backend:PiecewiseBackend.__call__"
TRACE = "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper.__call__"
WORKER_SEAMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((LOAD_ARTIFACTS, BACKEND, COMPILER_FACTORS, IS_COMPILED, MEASURE, RUN_PIECE, TRACE), ()),
    LOAD_FUNCTION: ("model", "aot_compilation_path"),
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_weights": ("model",),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_run": ("is_profile",),
    "vllm.v1.worker.gpu_worker:Worker.load_model": (),
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory": (),
    "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model": (),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.profile_cudagraph_memory": (),
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture": ("create_forward_fn",),
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.run_pw_graph": (),
    "vllm.v1.worker.gpu.cudagraph_utils:graph_capture": ("device", "stream"),
    "vllm.v1.worker.gpu_worker:measure_kv_cache_blocks": (),
    "vllm.compilation.cuda_graph:CUDAGraphWrapper": ("runnable",),
    "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphWrapper": ("runnable",),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.get_draft_model": (),
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model": (),
    "vllm.compilation.cuda_graph:CUDAGraphEntry": ("cudagraph", "output"),
    "vllm.compilation.counter:compilation_counter.num_cudagraph_captured": (),
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights": (),
    f"{_ALL_REDUCE}.register_graph_buffers": (),
    f"{_ALL_REDUCE}._all_reduce_chunk": ("inp", "out"),
    "vllm._custom_ops:get_graph_buffer_ipc_meta": (),
    "vllm._custom_ops:register_buffer": (),
    "triton:knobs.runtime.jit_post_compile_hook": (),
}

_OWN_MEMORY = "it maps device memory itself"
# The settings with which the plugin cannot restore, each with its feature's name and the reason.
_UNSUPPORTED = {
    "model_config.enable_sleep_mode": ("sleep mode", _OWN_MEMORY),
    "model_config.enable_cumem_allocator": ("the cuMem allocator", _OWN_MEMORY),
    "model_config.checkpoint_prepare_on_startup": ("process checkpointing", "it saves the process itself"),
    "parallel_config.enable_elastic_ep": ("elastic expert parallelism", "its ranks change"),
    "parallel_config.enable_eplb": ("expert load balancing", "it moves weights after the answers"),
    "parallel_config.use_ubatching": ("microbatching", "it captures on several threads"),
    "offload_config.prefetch.offload_group_size": ("prefetching weights", "its copies span the passes"),
    "profiler_config.profiler": ("profiling", "a restore has no capture to profile"),
}
# With another value, capture's answers would leave out a part of serving. It needs MEDUSA_TRY_UNTESTED.
_WHOLE_CONTEXTS = "answers are too short to be shared out among ranks as contexts are"
_BEYOND_ANSWERS: dict[str, tuple[tuple[object, ...], str]] = {
    "model_config.runner_type": (("generate",), "answers are log-probabilities"),
    "model_config.enable_prompt_embeds": ((False,), "answers take only tokens"),
    "model_config.is_encoder_decoder": ((False,), "answers give an encoder no input"),
    "aux_output_config.enabled": ((False,), "answers do not include the routed experts"),
    "parallel_config.prefill_context_parallel_size": ((1,), _WHOLE_CONTEXTS),
    "parallel_config.decode_context_parallel_size": ((1,), _WHOLE_CONTEXTS),
    "parallel_config.worker_cls": (("vllm.v1.worker.gpu_worker.Worker",), "another worker has other seams"),
    "kv_transfer_config": ((None,), "answers use no connector"),
    "ec_transfer_config": ((None,), "answers use no connector"),
    "weight_transfer_config": ((None,), "weights change after the answers"),
    "watermark_config": ((None,), "answers have no watermark"),
    "diffusion_config": ((None,), "answers do not denoise"),
}
# The values that need no answers. These lists are frozen, since an archive's answers prove any other.
_TESTED: dict[str, tuple[object, ...]] = {
    "model_config.architecture": ("LlamaForCausalLM", "Qwen3ForCausalLM", "Gemma2ForCausalLM"),
    "model_config.model_impl": ("auto",),
    "model_config.quantization": (None,),
    "cache_config.cache_dtype": ("auto",),
    "cache_config.kv_sharing_fast_prefill": (False,),
    "load_config.load_format": ("auto", "hf", "safetensors"),
    "kernel_config.linear_backend": ("auto",),
    "kernel_config.monokernel": (False,),
    "engram_config": (None,),
    "lora_config": (None,),
    "speculative_config": (None,),
    "model_config.enforce_eager": (False,),
    "model_config.is_multimodal_model": (False,),
    "model_config.is_hybrid": (False,),
    "model_config.is_attention_free": (False,),
    "offload_config.uva.cpu_offload_gb": (0,),
    "compilation_config.use_inductor_graph_partition": (False, None),
    "compilation_config.cudagraph_copy_inputs": (False,),
    "compilation_config.pass_config.fuse_allreduce_rms": (False, None),
    "parallel_config.pipeline_parallel_size": (1,),
    "parallel_config.data_parallel_size": (1,),
    "parallel_config.enable_expert_parallel": (False,),
    "parallel_config.nnodes": (1,),
    "parallel_config.distributed_executor_backend": ("uni", "mp"),
}
_TESTED_ATTENTION = ("FLASH_ATTN", "TRITON_ATTN")
# Version 3 has not been run. The state that it adds is scheduler metadata, which no forward pass makes.
_FLASH_VERSIONS = (None, 2, 3)


def _setting(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = getattr(config, name)
    return config


def _named(path: str, value: object) -> str:
    return f"{path}={value}" if isinstance(value, (str, int)) else path


def _config_objections(config: Any) -> Iterator[str | None]:
    from vllm import envs
    from vllm.compilation.breakable_cudagraph import is_breakable_cudagraph_enabled
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        yield "Medusa needs an NVIDIA GPU"
    yield gate.missing_seam(WORKER_SEAMS)
    refused = [gate.with_flag(path, *one) for path, one in _UNSUPPORTED.items() if _setting(config, path)]
    for feature, cause in refused:
        yield f"Medusa does not support {feature}, since {cause}"
    if is_breakable_cudagraph_enabled(config.compilation_config):
        yield admission.untested("capturing breakable graphs")
    for variable in ("VLLM_ENABLE_STARTUP_PLAN", "VLLM_USE_NCCL_SYMM_MEM"):
        if getattr(envs, variable):
            yield admission.untested(variable)
    for path, (usual, cause) in _BEYOND_ANSWERS.items():
        if (value := _setting(config, path)) not in usual:
            yield gate.unprovable(_named(path, value), cause)
    for path, tested in _TESTED.items():
        if (value := _setting(config, path)) not in tested:
            yield admission.untested(_named(path, value))


def _model_objections(config: Any) -> Iterator[str | None]:
    from medusa_cuda.vllm import _all_reduce

    for layer in config.compilation_config.static_forward_context.values():
        name = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else None
        if name not in _TESTED_ATTENTION:
            yield admission.untested(f"attention backend {name}" if name else f"layer {type(layer).__name__}")
        elif (version := getattr(layer.impl, "vllm_flash_attn_version", None)) not in _FLASH_VERSIONS:
            yield admission.untested(f"FlashAttention {version}")
    for other in _all_reduce.others():
        yield admission.untested(f"all-reduce {type(other).__name__}")


def _first(objections: Iterator[str | None]) -> str | None:
    return gate.reason_from(lambda: next(filter(None, objections), None))


def objection_to_config(config: Any) -> str | None:
    return _first(_config_objections(config))


def objection_to_model(config: Any) -> str | None:
    """To what vLLM has chosen by the time the model is loaded."""
    return _first(_model_objections(config))
