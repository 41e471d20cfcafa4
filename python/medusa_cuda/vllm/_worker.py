"""Follows a worker through its start, and decides whether Medusa takes part."""

from typing import Any

from medusa_cuda.engines import answers, caches, gate, identity
from medusa_cuda.engines.patching import wrap, wrapped
from medusa_cuda.vllm import _caches, _config, _support

_has_worker = False


def install() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    wrap(WorkerWrapperBase, "init_device", _init_device)


def _init_device(original: Any, wrapper: Any) -> Any:
    global _has_worker
    if _has_worker or gate.has_declined():  # a second engine in one process is left alone
        return original(wrapper)
    _has_worker = True
    worker = wrapper.worker
    config = worker.vllm_config
    reason = _support.objection_to_config(config)
    try:
        settings = _config.of(config)
    except Exception as error:  # additional_config can hold anything
        reason = reason or f"its settings cannot be compared with another start's ({error!r})"
    if reason is not None:
        is_first = worker.rank == 0 and not getattr(config.parallel_config, "data_parallel_index", 0)
        gate.decline("vLLM", reason, is_speaker=is_first)
        return original(wrapper)

    import medusa_cuda.torch as medusa  # from here on, it takes the ranks from torch.distributed

    medusa.compare_listed_only()
    medusa.configure(settings)
    result = original(wrapper)
    carried = _caches.restored()
    undo = wrap(worker, "load_model", lambda load, **named: _load_model(load, named, undo, worker, carried))
    return result


def _gather(reason: str | None) -> list[str | None]:
    """Returns every rank's."""
    import torch
    from vllm.distributed import get_world_group

    reasons = [reason] * get_world_group().world_size
    if len(reasons) > 1:
        torch.distributed.all_gather_object(reasons, reason, group=get_world_group().cpu_group)
    return reasons


def _load_model(load: Any, named: dict[str, Any], undo: Any, worker: Any, carried: caches.Caches) -> None:
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    import medusa_cuda.torch as medusa
    from medusa_cuda.vllm import _answers, _graphs, _memory

    undo()
    files: list[str] = []

    def note_files(original: Any, *arguments: Any, **options: Any) -> Any:
        found = original(*arguments, **options)
        files.extend(found[1])
        return found

    with wrapped(DefaultModelLoader, "_prepare_weights", note_files):
        load(**named)

    reason = _support.objection_to_model(worker.vllm_config)
    if not files and worker.load_config.load_format != "dummy":
        reason = reason or "its loader does not tell which files the weights come from"
    try:
        medusa.configure(weights=identity.weights(files))
    except (OSError, ValueError) as error:
        reason = reason or f"the weights' files cannot be read again ({error})"
    if (reason := next(filter(None, _gather(reason)), None)) is not None:
        gate.decline("vLLM", reason, is_speaker=worker.rank == 0)
        return

    runner = worker.model_runner
    _caches.settle_triton(carried, runner.get_model())
    medusa.track(model=runner.get_model(), inputs=runner.input_buffers)
    graphs = _graphs.Graphs(runner)
    _memory.install(worker)

    def warm_up_and_capture(original: Any) -> Any:
        undo_warm_up()
        with graphs.in_stages(), _answers.pieces_left_to_answers(), _memory.measuring_after(graphs.build_all):
            result = original()
        batches = _answers.batches(worker, result.num_kv_blocks)
        answers.give("vLLM", batches, _gather, is_speaker=worker.rank == 0)
        carried.save()
        medusa.ready()
        return result

    undo_warm_up = wrap(worker, "compile_or_warm_up_model", warm_up_and_capture)
