"""One fingerprint for a series of stages, such as an engine's capture loop.

A stage usually has its own fingerprint, because the program can change anything between two stages. In an
engine's loop only the engine's own code runs between them. It is therefore enough to compare the model once,
before the loop, together with the source of all the code that the loop runs and the variables that it reads.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator

from medusa_cuda import api
from medusa_cuda.api import Mode
from medusa_cuda.torch import _clock, _code, _fingerprint
from medusa_cuda.torch._paths import Roots

_KEY = "series#host-values"

Guard = Callable[[], contextlib.AbstractContextManager[None]]

chosen: "Series | None" = None  # while this is set, stages have no fingerprints of their own


def is_in_archive() -> bool:
    return api.get_condition(_KEY) is not None


class Series:
    """The fingerprint leaves out objects of the packages in `skipped`, and the environment variables for
    which `may_differ` returns true. The caller declares those that matter as config.

    `guard` is put around a stage outside the loops, and makes it always run if it changes the model.
    The fingerprint is saved as the condition `key`.
    """

    def __init__(
        self, skipped: tuple[str, ...], may_differ: Callable[[str], bool], guard: Guard, key: str = _KEY
    ) -> None:
        self._key = key
        self._guard = guard
        self._skipped = skipped
        self._may_differ = may_differ
        self._has_begun = False
        self._taken: _fingerprint.Whole | None = None
        self._tracing = contextlib.ExitStack()
        self._is_running = False
        self.trace = _code.Trace()

    @contextlib.contextmanager
    def running(self, roots: Roots) -> Iterator[None]:
        """Put it around each of the engine's loops. Only the first loop compares `roots`."""
        if not self._has_begun:
            self._has_begun = True
            with _clock.examining():
                self._begin(roots)
        self._is_running = api.get_mode() == Mode.RECORD
        self._trace_on()
        try:
            yield
        finally:
            self._is_running = False
            self._tracing.close()

    def _begin(self, roots: Roots) -> None:
        try:
            if api.get_mode() == Mode.RECORD:
                self._taken = _fingerprint.Whole(roots, self._skipped)
            elif api.get_mode() != Mode.NORMAL and (reason := self._change_in(roots)) is not None:
                api.fail_later_stages(reason)
        except Exception as error:  # an engine's objects can be anything
            reason = f"the model's Python objects could not be examined: {error!r}"
            api.fail_later_stages(reason)
            api.log(f"warning: no graph can be restored, because {reason}")

    def _change_in(self, roots: Roots) -> str | None:
        saved = pickle.loads(api.get_condition(self._key) or pickle.dumps(None))
        if saved is None:
            return "the model's Python objects were not recorded"
        now = _fingerprint.Comparison(_fingerprint.Fingerprint(*saved), roots)
        return now.changed_surroundings() or now.changed_value(may_find_noise=True)

    def _trace_on(self) -> None:
        if self._is_running:
            self._tracing.enter_context(self.trace.following())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Put it around Medusa's own work for a stage, which tracing would slow down."""
        self._tracing.close()
        try:
            yield
        finally:
            self._trace_on()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Put it around the work of a stage in a recording start."""
        with contextlib.nullcontext() if self._is_running else self._guard(), self.trace.following():
            yield

    def conditions(self) -> dict[str, bytes]:
        """Returns what the last stage of a recording start must save."""
        fingerprint = self._taken and self._taken.fingerprint(self.trace, self._may_differ)
        return {self._key: pickle.dumps(fingerprint and tuple(fingerprint), protocol=5)}
