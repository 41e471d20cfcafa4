"""Follows a worker through its start, and decides whether Medusa takes part."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from medusa_cuda.engines import gate, identity, plugin
from medusa_cuda.engines.patching import wrap, wrap_seam, wrapped
from medusa_cuda.vllm import _caches, _config, _ranks, _support

_has_worker = False


def install() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    wrap(WorkerWrapperBase, "init_device", _init_device)
    _ranks.install()


def _init_device(original: Any, wrapper: Any) -> Any:
    global _has_worker
    if _has_worker or gate.has_declined():  # a second engine in one process is left alone
        return original(wrapper)
    _has_worker = True
    return _Worker(wrapper.worker).init_device(lambda: original(wrapper))


class _Worker:
    """Its methods take the place of the worker's, and are given the originals."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._start = plugin.Start(_config.ENGINE, plugin.gather, lambda: _ranks.is_speaker(worker))

    def _take_settings(self) -> str | None:
        """They are read now, because vLLM goes on to store its measurements among them."""
        reason = _support.objection_to_config(self._worker.vllm_config)
        try:
            self._settings = _config.of(self._worker.vllm_config)
        except Exception as error:  # additional_config can hold anything
            return reason or gate.failed_check(
                f"its settings cannot be compared with another start's ({error!r})"
            )
        return reason

    def init_device(self, original: Any) -> Any:
        reason = gate.reason_from(self._take_settings)
        # Other hosts may have other variables, so there the ranks decide together, once they can.
        is_on_one_host = _ranks.are_on_one_host(self._worker.vllm_config.parallel_config)
        if is_on_one_host and not self._start.admits(lambda: reason, is_same_on_all_ranks=True):
            return original()
        import medusa_cuda.torch  # noqa: F401  # from here on, it takes the ranks from torch.distributed

        _ranks.join_replicas(self._worker)
        result = original()
        if not is_on_one_host and not self._start.admits(lambda: reason):
            return result
        self._caches = _caches.find()
        self._start.restore_caches(self._caches)
        if self._start.admits(lambda: None):  # the archive can now say what its capture proved
            self._start.until_finished(wrap(self._worker, "load_model", self._load_model))
        return result

    def _take_model(self, files: list[str], loads: int) -> str | None:
        runner = self._worker.model_runner
        if (reason := _support.objection_to_model(self._worker.vllm_config)) is not None:
            return reason
        draft = runner.get_draft_model()
        drafts = [] if draft is None else [runner.speculative_config.draft_model_config]
        weights = [*files]
        # A loader that does not name its files is taken to have read the model's folder.
        if loads < 1 + len(drafts) or not files:
            configs = (self._worker.model_config, *drafts)
            weights += {str(path): None for one in configs for path in identity.weight_files(one.model)}
        if not weights and self._worker.load_config.load_format != "dummy":
            return gate.unknown_weights("its loader does not tell which files the weights come from")
        return self._start.take_model(
            self._settings, weights, runner.get_model(), draft, inputs=runner.input_buffers
        )

    def _load_model(self, original: Any, **named: Any) -> None:
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        from medusa_cuda.vllm import _ahead, _all_reduce, _compiling, _graphs, _memory

        worker, runner = self._worker, self._worker.model_runner
        self._graphs = _graphs.Graphs(runner, self._start.capturing)
        compiler = _compiling.Compiler(runner)
        ahead = _ahead.Ahead(compiler)
        self._has_early_stages = self._start.has_early_stages()
        files: list[str] = []
        loaded: list[type] = []  # the models that vLLM's usual loader has loaded

        def note_files(prepare: Any, *arguments: Any, **options: Any) -> Any:
            found = prepare(*arguments, **options)
            files.extend(found[1])
            return found

        def load_weights(load: Any, loader: Any, model: Any, *arguments: Any, **options: Any) -> Any:
            loaded.append(type(model))
            is_target = (
                getattr(runner, "model", None) is None
            )  # the runner has its model before a draft loads
            if is_target and _ahead.is_wanted() and self._has_early_stages:
                ahead.load(model, lambda: _caches.settle_triton(self._caches, model))
            return load(loader, model, *arguments, **options)

        self._start.until_finished(
            self._graphs.withdraw,
            _caches.load_artifacts_in_order(),
            wrap_seam(_support.LOAD_FUNCTION, ahead.load_function),
        )
        with (
            wrapped(DefaultModelLoader, "_prepare_weights", note_files),
            wrapped(DefaultModelLoader, "load_weights", load_weights),
        ):
            original(**named)
        if not self._start.admits(lambda: self._take_model(files, len(loaded))):
            return
        _caches.settle_triton(self._caches, runner.get_model())
        self._graphs.take_all_reduce()
        self._skips_passes = self._start.can_skip_passes(_all_reduce.exchange_beyond_nccl())
        _memory.install(worker, self._skipping_the_pass(compiler, ahead), skips_passes=self._skips_passes)
        self._start.until_finished(wrap(worker, "compile_or_warm_up_model", self._warm_up_and_capture))

    @contextlib.contextmanager
    def _skipping_the_pass(self, compiler: Any, ahead: Any) -> Iterator[None]:
        """Makes stages of compiling and of the profiling pass, unless the archive was made without those."""
        from medusa_cuda.vllm import _profiling

        def prepare(forward_pass: Callable[[], object]) -> None:
            compiler.compile(forward_pass)
            ahead.check_all_was_used()

        if not self._has_early_stages:
            yield
            return
        self._start.compare_model()
        with _profiling.Pass(self._worker.model_runner, prepare, is_stage=self._skips_passes).as_stage():
            yield
        self._start.keep(compiler.conditions() | ahead.conditions())
        self._caches.count_seconds(compiler.seconds)

    def _capture_model(self, original: Any, *arguments: Any, **named: Any) -> Any:
        from medusa_cuda.engines import lockstep

        if self._worker.parallel_config.pipeline_parallel_size == 1:
            return original(*arguments, **named)
        with lockstep.kept(plugin.gather):
            return original(*arguments, **named)

    def _warm_up_and_capture(self, original: Any) -> Any:
        from medusa_cuda.vllm import _answers, _memory

        with (
            self._graphs.in_stages() if self._skips_passes else contextlib.nullcontext(),
            _memory.measuring_after_graphs(),
            wrapped(self._worker.model_runner, "capture_model", self._capture_model),
        ):
            result = original()
        self._start.answer(_answers.batches(self._worker, self._graphs.managers, result.num_kv_blocks))
        self._graphs.managers.clear()
        self._start.finish()
        return result
