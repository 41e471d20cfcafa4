"""What the plugin makes of vLLM's real settings. No engine is started."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from conftest import LOCAL, MEDUSA
from test_vllm import BENCH


@pytest.fixture(scope="module", autouse=True)
def bench():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (LOCAL | BENCH | {"MEDUSA_EMULATOR_DEVICES": 2}).items():
            if value is not None:
                patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="module")
def model(make_model):
    return make_model()


def configure(model, **options):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(model=str(model), **options).create_engine_config()


def test_without_the_preload_nothing_heavy_is_imported():
    code = "import sys, medusa_cuda.vllm as p; p.register(); print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_untested_version_fails_a_capture_that_compares_nothing(tmp_path):
    code = (
        "import sys, vllm; vllm.__version__ = '0.99.0'; import medusa_cuda.vllm as p; p.register();"
        "print('medusa_cuda.vllm._worker' in sys.modules, flush=True)"
    )
    command = [MEDUSA, "capture", "--no-check", "-o", tmp_path / "a", "--", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "True" not in done.stdout
    assert "version 0.99.0 has not been tested with Medusa. Set MEDUSA_TRY_UNTESTED=1" in done.stderr


def test_config_has_no_places_or_names(model, tmp_path, monkeypatch):
    from medusa_cuda.vllm import _config

    here = _config.of(configure(model, tensor_parallel_size=2)).compared
    assert [text for text in here.values() if str(model) in text or os.environ["HOME"] in text] == []
    for name in ("VLLM_PORT", "VLLM_API_KEY", "VLLM_SERVICE_PORT_HTTP", "VLLM_ENGINE_READY_TIMEOUT_S"):
        monkeypatch.setenv(name, "1234")
    elsewhere = shutil.copytree(model, tmp_path / "elsewhere")
    options = {"served_model_name": "other", "master_port": 1234, "download_dir": str(tmp_path)}
    assert _config.of(configure(elsewhere, tensor_parallel_size=2, **options)).compared == here


def test_config_has_settings_and_variables(model, make_model, monkeypatch):
    from medusa_cuda.vllm import _config

    usual = _config.of(configure(model)).compared

    def changes(folder, **options):
        return {name for name, _ in _config.of(configure(folder, **options)).compared.items() - usual.items()}

    assert "scheduler_config.max_num_seqs" in changes(model, max_num_seqs=3)
    assert "model_config.dtype" in changes(model, dtype="bfloat16")
    assert "model_config.hf_config.rms_norm_eps" in changes(make_model(rms_norm_eps=1e-3))
    variables = {
        "VLLM_CUSTOM_ALLREDUCE_ALGO": "2stage",
        "VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": "0",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0",
    }
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    assert changes(model) == set(variables)


def test_a_miss_names_the_flag_or_the_entry_of_the_models_config(model, make_model):
    from vllm.engine.arg_utils import EngineArgs

    from medusa_cuda.engines import causes
    from medusa_cuda.vllm import _config, _origins

    def names(folder, **options):
        changed = _config.of(configure(folder, **options)).compared.items() - usual.items()
        return {origin.name for name, _ in changed if (origin := _origins.of(name)) is not None}

    usual = _config.of(configure(model)).compared
    assert {"--max-model-len", "--kv-cache-dtype", "--attention-backend"} <= names(
        model, max_model_len=64, kv_cache_dtype="fp8", attention_backend="TRITON_ATTN"
    )
    assert names(make_model(rms_norm_eps=1e-3)) == {"rms_norm_eps in the model's config.json"}
    assert set(filter(None, _origins._FLAGS.values())) <= EngineArgs.__dataclass_fields__.keys()
    assert causes.Causes(_origins.of).named("cache_config.cache_dtype=fp8") == "--kv-cache-dtype fp8"


@pytest.mark.parametrize(
    "options",
    [
        {"enable_mfu_metrics": True},
        {"kv_cache_metrics": True},
        {"cudagraph_metrics": True},
        {"scheduling_policy": "priority"},
        {"max_num_queued_reqs": 5},
        {"max_num_queued_tokens": 500},
    ],
)
def test_metrics_and_queue_limits_may_differ(model, options):
    from medusa_cuda.vllm import _config

    usual, other = _config.of(configure(model)), _config.of(configure(model, **options))
    assert other.at_last_release != usual.at_last_release
    assert other.compared == usual.compared


def test_a_quantizations_list_of_names_has_no_order(model):
    from vllm.model_executor.layers.quantization import get_quantization_config

    from medusa_cuda.vllm import _config

    config = configure(model)

    def compared(*names, group_size=128):
        saved = {
            "bits": 4,
            "group_size": group_size,
            "zero_point": True,
            "modules_to_not_convert": list(names),
        }
        config.quant_config = get_quantization_config("awq").from_config(saved)
        return _config.of(config).compared

    assert compared("lm_head", "visual") == compared("visual", "lm_head") != compared("visual")
    assert compared("visual") != compared("visual", group_size=64)


@pytest.mark.parametrize(
    ("manager", "library"), [("AgRsAll2AllManager", None), ("DeepEPLLAll2AllManager", "DeepEPLL")]
)
def test_an_exchange_of_tokens_beyond_nccl_is_named(monkeypatch, manager, library):
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import all2all

    from medusa_cuda.vllm import _all_reduce

    assert _all_reduce.exchange_beyond_nccl() is None
    communicator = SimpleNamespace(all2all_manager=object.__new__(getattr(all2all, manager)))
    monkeypatch.setattr(parallel_state, "_EP", SimpleNamespace(device_communicator=communicator))
    assert _all_reduce.exchange_beyond_nccl() == library


@pytest.mark.parametrize(
    ("options", "reason", "can_be_tried"),
    [
        ({"enable_sleep_mode": True}, "sleep mode", False),
        ({"enable_prompt_embeds": True}, "answers take only tokens", True),
    ],
)
def test_features_that_answers_cannot_prove_are_declined(model, monkeypatch, options, reason, can_be_tried):
    from medusa_cuda.vllm import _support

    config = configure(model, **options)
    assert reason in _support.objection_to_config(config)
    monkeypatch.setenv("MEDUSA_TRY_UNTESTED", "1")
    assert (_support.objection_to_config(config) is None) == can_be_tried


@pytest.mark.parametrize(
    ("options", "variable", "noted"),
    [
        ({"kv_cache_dtype": "fp8"}, None, "cache_config.cache_dtype=fp8"),
        ({"enable_lora": True}, None, "lora_config"),
        ({"data_parallel_size": 2}, None, "parallel_config.data_parallel_size=2"),
        ({"pipeline_parallel_size": 2}, None, "parallel_config.pipeline_parallel_size=2"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            None,
            "speculative_config",
        ),
        ({}, "VLLM_USE_BREAKABLE_CUDAGRAPH", "capturing breakable graphs"),
        ({}, "VLLM_ENABLE_STARTUP_PLAN", "VLLM_ENABLE_STARTUP_PLAN"),
    ],
)
def test_what_answers_can_prove_is_only_noted(model, monkeypatch, options, variable, noted):
    from medusa_cuda.engines import admission
    from medusa_cuda.vllm import _support

    monkeypatch.setattr(admission, "_noted", [])
    if variable:
        monkeypatch.setenv(variable, "1")
    assert _support.objection_to_config(configure(model, **options)) is None
    assert admission._noted == [noted]


def test_a_missing_seam_is_declined(model, monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    from medusa_cuda.vllm import _support

    config = configure(model)
    assert _support.objection_to_config(config) is None
    monkeypatch.delattr(CudaGraphManager, "capture")
    assert "CudaGraphManager.capture" in _support.objection_to_config(config)


@pytest.mark.parametrize(
    ("tokens", "most_requests", "longest", "lengths"),
    [
        (1, 4, 31, [1]),
        (9, 4, 31, [5, 4]),
        (9, 1, 31, [9]),
        (100, 8, 31, [25, 25, 25, 25]),
        (64, 2, 31, [31, 31]),
    ],
)
def test_an_answers_prompts_keep_within_the_users_limits(tokens, most_requests, longest, lengths):
    from medusa_cuda.vllm import _answers

    assert _answers.prompt_lengths(tokens, most_requests, longest) == lengths


@pytest.mark.parametrize(
    ("count", "changes", "words"),
    [
        (2, {}, None),
        (1, {"data_parallel_external_lb": True}, None),
        (1, {}, "on several hosts"),
        (2, {"nnodes": 2}, "on several hosts"),
        (2, {"distributed_executor_backend": "ray"}, "with Ray's executor"),
    ],
)
def test_replicas_that_cannot_reach_one_launcher_start_normally(model, monkeypatch, count, changes, words):
    from medusa_cuda.vllm import _ranks

    config, reasons, stores = configure(model, data_parallel_size=2), [], []
    vars(config.parallel_config).update(changes)
    monkeypatch.setattr(_ranks.gate, "decline", lambda _, reason: reasons.append(reason))
    monkeypatch.setattr(_ranks.gate, "has_declined", lambda: bool(reasons))

    def launch(_, local_engine_count, start_index, vllm_config):
        stores.append("MEDUSA_VLLM_REPLICAS" in os.environ)

    _ranks._launch(launch, SimpleNamespace(), count, 0, config)
    assert [words in reason for reason in reasons] == [True] * (words is not None)
    assert stores == [count == 2 and words is None]


@pytest.mark.parametrize(
    ("replicas", "size", "speakers"), [("2 2 1", 1, [2]), (None, 1, [2, 3]), (None, 4, [])]
)
def test_each_set_of_ranks_has_one_speaker(monkeypatch, replicas, size, speakers):
    from medusa_cuda.vllm import _ranks

    def worker(index, rank):
        parallel = SimpleNamespace(data_parallel_index=index, data_parallel_size=size)
        return SimpleNamespace(rank=rank, vllm_config=SimpleNamespace(parallel_config=parallel))

    if replicas is not None:
        monkeypatch.setenv("MEDUSA_VLLM_REPLICAS", replicas)
    assert [index for index in (2, 3) if _ranks.is_speaker(worker(index, 0))] == speakers
    assert not _ranks.is_speaker(worker(2, 1))
