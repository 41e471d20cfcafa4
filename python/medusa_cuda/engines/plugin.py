"""The skeleton of a plugin for a stock engine. docs/integrate/plugin.md shows how to write one.

A plugin describes its engine in an `Engine`, and calls `is_wanted` and `fits` in each process. On each rank
it then makes a `Start`, and calls that object's methods from the engine's seams, in the order of this file.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, NamedTuple, TypeVar

from medusa_cuda import api
from medusa_cuda.engines import (
    admission,
    answers,
    caches,
    causes,
    flashinfer,
    gate,
    identity,
    last_release,
    metrics,
    quiet,
    standbys,
    timing,
)

T = TypeVar("T")
Objection = Callable[[], str | None]  # returns why the plugin cannot take part, or None

_EARLY_KEY = "model#host-values"
_PYTORCH_COMPILERS = (
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch._subclasses", "torch._guards"),
    *("torch.fx", "torch.utils._config_module", "triton"),
)


@dataclasses.dataclass(frozen=True)
class Engine:
    name: str
    package: str
    tested_versions: Collection[str]
    # Shell patterns for the environment variables that are config, and for the exceptions among them.
    variables: Collection[str]
    irrelevant_variables: Collection[str]
    # The model's fingerprint leaves out objects of these packages, since config covers them.
    settings_packages: tuple[str, ...]
    # Nothing looks into objects of these packages, or of PyTorch's compilers.
    compiler_packages: tuple[str, ...] = ()
    # Returns the flag, package or file behind a setting, by which a miss then names it.
    origin_of: causes.OriginOf = lambda _: None


class Settings(NamedTuple):
    """An engine's settings by name. A miss names the one that differs."""

    compared: Mapping[str, str]
    at_last_release: Mapping[str, str] | None = None  # if release 502fec1 compared others
    secrets: Collection[str] = ()  # no carried file may hold one of these


def _time_the_server() -> None:
    timing.when_listening(lambda: metrics.publish_ready(timing.since_start()))


def is_wanted(*, uses_default_registry: bool = False) -> bool:
    """Call it first in each process. If it returns false, the plugin must do nothing and import nothing.

    `uses_default_registry` says that the engine may serve the metrics in prometheus_client's `REGISTRY`.
    """
    if api.get_mode() == api.Mode.RESTORE:
        metrics.begin(uses_default_registry=uses_default_registry)
        if gate.has_declined():
            gate.follow_decline()
            _time_the_server()
    if not gate.is_wanted():
        return False
    timing.note_start()
    quiet.mute_when_stopped()
    return True


def fits(engine: Engine, seams: Mapping[str, Collection[str]]) -> bool:
    """Returns whether this version of the engine has these seams and may be used. If not, it declines."""
    version = importlib.import_module(engine.package).__version__
    causes.current = causes.Causes(engine.origin_of, engine.variables)
    reason: str | None = None
    if (missing := gate.missing_seam(seams)) is not None:
        tested = " or ".join(engine.tested_versions)
        reason = gate.other_version(f"{missing.cause}; it is {version}, and Medusa was made for {tested}")
    elif version.partition("+")[0] not in engine.tested_versions:
        reason = admission.untested(f"version {version}")
    if reason is not None:
        gate.decline(engine.name, reason)
        _time_the_server()
        return False
    standbys.note_spawns(engine.package)
    return True


def gather(own: T) -> list[T]:
    """Returns the value of every rank that votes with this one."""
    from medusa_cuda.torch import _ranks

    return _ranks.gather(own)


class Start:
    """One rank's start. `gather` exchanges a value among the ranks, and only the speaker logs."""

    def __init__(self, engine: Engine, gather: answers.Gather, is_speaker: Callable[[], bool]) -> None:
        self._engine = engine
        self._gather = gather
        self._is_speaker = is_speaker
        self._caches: caches.Caches | None = None
        self._roots: dict[str, object] = {}
        self._secrets: Collection[str] = ()
        self._conditions: dict[str, bytes] = {}
        self._steady = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        self._undo.push(self._steady)

    def admits(self, objection: Objection, *, is_same_on_all_ranks: bool = False) -> bool:
        """Returns true if no rank has an objection. Otherwise the plugin withdraws on every rank."""
        reason = gate.reason_from(objection)
        if reason is None and self._caches is not None:
            # The archive can be read by now. One rank may have found an archive where another has not.
            reason, is_same_on_all_ranks = (
                gate.reason_from(lambda: admission.unproved(self._engine.package)),
                False,
            )
        if not is_same_on_all_ranks:
            reason = next(filter(None, self._gather(reason)), None)
        if reason is not None:
            self._undo.close()
            gate.decline(self._engine.name, reason, is_speaker=self._is_speaker())
        return reason is None

    def until_finished(self, *undoers: Callable[[], None]) -> None:
        """Takes results of `patching.wrap`, to undo when the start finishes or the plugin withdraws."""
        for undo in undoers:
            self._undo.callback(undo)

    def can_skip_passes(self, exchange: str | None) -> bool:
        """Returns whether the plugin may make stages of forward passes, and logs one line if not.

        `exchange` names the library through which experts exchange tokens, and is None for NCCL. Other
        libraries, such as DeepEP, keep state that no stage can restore.
        """
        if exchange is not None and self._is_speaker():
            api.log(
                f"{self._engine.name} runs its forward passes and captures its graphs at every start, since "
                f"Medusa cannot restore {exchange}. Its other stages are still restored."
            )
        return exchange is None

    def restore_caches(self, carried: caches.Caches) -> None:
        """Call it once the rank is known and its GPU's context is current, before the engine compiles."""
        import torch

        from medusa_cuda.torch import _steady

        metrics.end_phase("launch")
        causes.current.read_archive()
        self._caches = carried
        carried.restore()
        if (folder := carried.folder(self._engine.package)) is not None:
            self.until_finished(flashinfer.carry_libraries(folder))
        self._steady.enter_context(standbys.imports_kept_frozen())
        # Loading the weights is left to collect its garbage, which may be large.
        if torch.cuda.is_initialized() and self._series is not None:
            self._steady.enter_context(_steady.imports_apart())

    @functools.cached_property
    def _series(self) -> Any:
        """The fingerprint that this start's stages share, or None for an archive of the last release."""
        from medusa_cuda.engines import module_state
        from medusa_cuda.torch import _paths, _series

        if last_release.wrote_the_archive():
            last_release.follow_its_rules()
        else:
            _paths.skipped_packages = (*_PYTORCH_COMPILERS, *self._engine.compiler_packages)
            module_state.skipped_packages = self._engine.settings_packages
            _series.chosen = self._new_series()
        return _series.chosen

    def _new_series(self, **options: str) -> Any:
        from medusa_cuda.engines import host_state
        from medusa_cuda.torch import _series

        skipped = (*self._engine.settings_packages, *self._engine.compiler_packages)
        is_irrelevant = functools.partial(identity.matches, patterns=self._engine.irrelevant_variables)
        return _series.Series(skipped, is_irrelevant, lambda: host_state.unchanged(self._roots), **options)

    def take_model(
        self,
        settings: Settings,
        weight_files: Iterable[str | PathLike[str]],
        model: object,
        draft: object = None,
        **inputs: object,
    ) -> str | None:
        """Declares what the stages rest on, or returns an objection. `inputs` hold the graphs' input buffers,
        and `draft` is the second model of speculative decoding.

        From here until `answer`, timing cannot move the buffers that the engine makes on this thread.
        """
        import medusa_cuda.torch as medusa
        from medusa_cuda.engines import random_names

        metrics.end_phase("weights")
        causes.current.take_settings(settings.compared, settings.secrets)
        if api.get_mode() == api.Mode.RECORD:
            self.keep(causes.current.conditions())
        config = settings.compared
        if self._series is None:
            config = last_release.config(self._engine.name, settings.at_last_release or config)
        else:
            self.keep(random_names.leave_out(config))
        try:
            medusa.configure(config, weights=identity.weights(weight_files))
        except (OSError, ValueError) as error:
            return gate.unknown_weights(f"the weights cannot be identified: {error}")
        self._roots = {"model": model} | ({} if draft is None else {"draft": draft})
        self._secrets = settings.secrets
        medusa.track(**self._roots, **inputs)
        if self._series is not None:
            self._steady.enter_context(medusa.steady())
        return None

    def has_early_stages(self) -> bool:
        """Returns whether any rank's archive has the stages of `compare_model`. Every rank calls it."""
        has_them = caches.is_new_archive() or api.get_condition(_EARLY_KEY) is not None
        return any(self._gather("yes" if has_them else None))

    def compare_model(self) -> None:
        """For a plugin that skips work before the capture loop. If the model has changed, all stages miss."""
        early = self._new_series(key=_EARLY_KEY)
        with early.running(self._roots):
            pass
        self.keep(early.conditions())

    def keep(self, conditions: Mapping[str, bytes | None]) -> None:
        """Saves the conditions that are not None with the last stage. Later starts can read them at once.

        `medusa verify` expects the archive's own set of keys, so under it each condition is the archive's.
        """
        if api.get_mode() != api.Mode.RECORD:
            return
        for key, own in conditions.items():
            if (data := own if caches.is_new_archive() else api.get_condition(key)) is not None:
                self._conditions[key] = data

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Put it around each of the engine's capture loops, whose passes the plugin makes stages of."""
        with self._series.running(self._roots) if self._series is not None else contextlib.nullcontext():
            yield

    def take_state(self) -> None:
        """Call it when every graph is made, if `answer` comes later. Capture compares memory as it is now."""
        import medusa_cuda.torch as medusa

        self._steady.close()
        if not gate.has_declined():
            medusa.begin_answers()

    def answer(self, batches: Generator[answers.Answer, None, None]) -> None:
        """Call it when every graph is made and no request has run. Only a capture runs the batches."""
        self._steady.close()
        if gate.has_declined():
            return
        is_speaker = self._is_speaker()
        has_answered = answers.give(self._engine.name, batches, self._gather, is_speaker=is_speaker)
        self.keep(admission.conditions(has_answered=has_answered, is_speaker=is_speaker))

    def finish(self) -> None:
        """Saves the caches and the model's fingerprint, and ends start-up."""
        import medusa_cuda.torch as medusa

        if gate.has_declined() or self._caches is None:
            return
        self._undo.close()
        is_recording = api.get_mode() == api.Mode.RECORD and self._series is not None
        self._caches.save(self._series.conditions() | self._conditions if is_recording else {}, self._secrets)
        self._caches, self._roots, self._conditions = None, {}, {}
        medusa.ready()
        metrics.end_phase("stages")
        metrics.publish_outcome()
