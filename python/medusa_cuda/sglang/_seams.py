"""What the plugin uses of SGLang, with the parameters that it relies on."""

import inspect

from medusa_cuda.engines import gate
from medusa_cuda.engines.patching import find

SCHEDULER_MODULE = "sglang.srt.managers.scheduler"
_RUNNERS = "sglang.srt.model_executor.runner"
_BACKENDS = "sglang.srt.model_executor.runner_backend"
FULL_BACKEND = f"{_BACKENDS}.full_cuda_graph_backend:FullCudaGraphBackend"
BREAKABLE_BACKEND = f"{_BACKENDS}.breakable_cuda_graph_backend:BreakableCudaGraphBackend"
_MODEL_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"
_COMPONENTS = "sglang.srt.managers.scheduler_components"

FIRST_ALL_REDUCE = "CustomAllreduce"  # the default for two GPUs without NVLink
FIRST_ALL_REDUCE_OPERATORS = "sglang.srt.distributed.device_communicators.custom_all_reduce:ops"
ALL_REDUCE = "CustomAllReduceV2"
ALL_REDUCE_ATTRIBUTES = ("_pending_graph_inputs", "_num_registered_rows", "_lease")
EVENT = "in_graph_metadata_prep_done"
MAKE_GROUPS = "sglang.srt.distributed.bootstrap:initialize_model_parallel"
MAKE_SCHEDULER = f"{SCHEDULER_MODULE}:Scheduler.__init__"
LOAD_WEIGHTS = f"{_MODEL_RUNNER}.load_model"
LOAD_MODEL = f"{SCHEDULER_MODULE}:Scheduler.init_model_worker"
BATCH_RESULT = f"{SCHEDULER_MODULE}:Scheduler.process_batch_result"
KV_BUDGET = f"{_CONFIGURATOR}._profile_available_bytes"
CAPTURE_PREFILL = f"{_RUNNERS}.prefill_cuda_graph_runner:PrefillCudaGraphRunner._capture_one_stream"
CAPTURE_DECODE = f"{_RUNNERS}.decode_cuda_graph_runner:DecodeCudaGraphRunner._capture_one_stream"
CAPTURE_ONE = (f"{FULL_BACKEND}.capture_one", f"{BREAKABLE_BACKEND}.capture_one")
CAPTURE_SCOPE = "graph_pool_capture_scope"  # each backend's module enters it once a shape has warmed up
MAKE_EVENT = f"{_RUNNERS}.decode_cuda_graph_runner:make_external_event"
LORA_BUFFERS = "sglang.srt.lora.mem_pool:LoRAMemoryPool.init_buffers"
# The first of these that a release has is called straight after its warm-up request.
SERVER_UP = (
    "sglang.srt.entrypoints.http_server:_mark_server_up",
    "sglang.srt.entrypoints.http_server:_freeze_gc_after_server_warmup",
)
WAIT_AND_WARM_UP = "sglang.srt.entrypoints.http_server:_wait_and_warmup"
WARM_UP = "sglang.srt.entrypoints.http_server:_execute_server_warmup"
WARM_UP_PARAMETER = "execute_warmup_func"
REQUEST = f"{_TOKENIZER}.generate_request"
OUTPUT = f"{_TOKENIZER}._handle_batch_output"
CONTEXT = "sglang.srt.runtime_context:get_context"
GROUPS = "sglang.srt.distributed.parallel_state:_groups"
FIELDS = "sglang.srt.arg_groups.arg_utils:record_fields"
VARIABLES = "sglang.srt.environ:envs"
KERNEL_CACHE = "sglang.kernels.jit.utils.compile.cache:cache_root"
# Only a capture imports these, for its answers. If one is missing, it says so and goes on without answers.
TOKENIZED = "sglang.srt.managers.io_struct:TokenizedGenerateReqInput"
ABORT = "sglang.srt.managers.io_struct:AbortReq"
SAMPLING = "sglang.srt.sampling.sampling_params:SamplingParams"
ADAPTER = "sglang.srt.lora.lora_registry:LoRARef"
RECEIVE = f"{_COMPONENTS}.request_receiver:SchedulerRequestReceiver.recv_requests"
SEND = f"{_COMPONENTS}.output_sender:SenderWrapper.send_output"
FORWARD = f"{_MODEL_RUNNER}.forward"

BEFORE_SCHEDULER: dict[str, tuple[str, ...]] = {
    MAKE_GROUPS: (),
    MAKE_SCHEDULER: (),
    LOAD_MODEL: (),
    f"{VARIABLES}.SGLANG_CACHE_DIR": (),
    KERNEL_CACHE: (),
}
# The launcher checks the scheduler's first seams too, so that it alone says if one is missing.
IN_LAUNCHER = BEFORE_SCHEDULER | {REQUEST: (), OUTPUT: ()}
# Some of these modules read the settings as they are imported, so they wait for the scheduler.
_IN_SCHEDULER: dict[str, tuple[str, ...]] = {
    BATCH_RESULT: ("batch",),
    KV_BUDGET: ("pre_model_load_memory",),
    f"{_CONFIGURATOR}.config_from_budget": ("budget_bytes",),
    CAPTURE_PREFILL: (),
    CAPTURE_DECODE: (),
    **dict.fromkeys(CAPTURE_ONE, ("shape_key", "forward_fn")),
    **{f"{one.partition(':')[0]}:{CAPTURE_SCOPE}": () for one in CAPTURE_ONE},
    MAKE_EVENT: (),
    LOAD_WEIGHTS: (),
    CONTEXT: (),
    GROUPS: (),
    FIELDS: (),
    "sglang.srt.server_args:ServerArgs.resolved_dict": (),
}
_ATTRIBUTES = {
    FULL_BACKEND: ("_outputs", "_pool", "_cuda_graph_runner"),
    BREAKABLE_BACKEND: ("_outputs", "_pool", "_cuda_graph_runner"),
    CAPTURE_DECODE.rpartition(".")[0]: ("backend", "model_runner", EVENT),
    CAPTURE_PREFILL.rpartition(".")[0]: ("backend", "model_runner"),
}


def missing_in_scheduler() -> str | None:
    if (reason := gate.missing_seam(_IN_SCHEDULER | dict.fromkeys(_ATTRIBUTES, ()))) is not None:
        return reason
    for seam, names in _ATTRIBUTES.items():
        kind = find(seam)
        mentioned = inspect.unwrap(kind.__init__).__code__.co_names
        for name in names:
            if name not in mentioned:
                return gate.other_version(f"this version's {kind.__name__} has no attribute {name}")
    return None
