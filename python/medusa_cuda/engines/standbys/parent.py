"""Starts the standbys, and hands a spawn over to one if it began as that child would have."""

import array
import atexit
import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from medusa_cuda.engines.standbys import freezing, spawning
from medusa_cuda.engines.standbys.expected import Spawn

# A child's descriptors keep their numbers from the parent, so a standby leaves the lower numbers free.
RESERVED_DESCRIPTORS = 250
_INHERITED = (
    *(b"Umask", b"Uid", b"Gid", b"Groups", b"SigBlk", b"CapEff", b"NoNewPrivs", b"Seccomp"),
    *(b"NSpgid", b"NSsid", b"Cpus_allowed", b"Mems_allowed"),
)
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
_PROGRAM = "from medusa_cuda.engines.standbys import waiting; waiting.main({}, {})"


class Program(NamedTuple):
    """What `multiprocessing` will tell a child about the program, as far as its imports need it."""

    main: dict[str, str]
    arguments: list[str]
    path: list[str]

    @classmethod
    def that_is_starting(cls, main_module: str | None) -> "Program":
        if main_module is None:
            main = {"init_main_from_path": os.path.abspath(sys.argv[0])}
            first = os.path.dirname(os.path.realpath(sys.argv[0]))
        else:
            main, first = {"init_main_from_name": main_module}, os.getcwd()
        return cls(
            main, sys.argv[:], sys.path[:] if getattr(sys.flags, "safe_path", 0) else [first, *sys.path]
        )


class HandOver(NamedTuple):
    request: spawning.Request
    environment: dict[str, str]
    path: list[str]
    ignored_signals: set[int]


def _status() -> dict[bytes, bytes]:
    lines = Path("/proc/thread-self/status").read_bytes().splitlines()
    return {name: value for name, _, value in (line.partition(b":") for line in lines)}


def ignored_signals() -> set[int]:
    """A child inherits these. Python's own list would miss those that a library has set."""
    mask = int(_status()[b"SigIgn"], 16)
    return {number for number in signal.valid_signals() if mask >> (number - 1) & 1}


def _inheritance() -> dict[str, object]:
    """What a child takes from its parent at the moment it is started, apart from what is handed over."""
    status = _status()
    return {
        **{f"its {name.decode()} in /proc": status.get(name) for name in _INHERITED},
        **{f"its descriptor {number}": os.readlink(f"/proc/self/fd/{number}") for number in (0, 1, 2)},
        "its working folder": os.getcwd(),
        "its priority": os.getpriority(os.PRIO_PROCESS, 0),
    }


class _Standby:
    def __init__(self, spawn: Spawn, program: Program) -> None:
        self.spawn = spawn
        self._environment = spawn.environment(os.environ)
        self._inheritance = _inheritance()
        self._arguments = program.arguments[1:]
        self._interpreter = [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*self._interpreter, "-c", _PROGRAM.format(theirs.fileno(), os.getpid()), spawning.FLAG],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                restore_signals=False,
            )
        task = pickle.dumps((spawn, program))
        self._socket.sendall(len(task).to_bytes(8, "little") + task, socket.MSG_NOSIGNAL)

    def _objection(self, request: spawning.Request) -> str | None:
        if request.modules != self.spawn.modules:
            return "its arguments come from other modules than at capture"
        if request.interpreter != self._interpreter:
            return "it is started by another command than at capture"
        if sys.argv[1:] != self._arguments:
            return "the engine has changed sys.argv"
        if max(request.descriptors) >= RESERVED_DESCRIPTORS:
            return f"it is given a descriptor above {RESERVED_DESCRIPTORS - 1}"
        for name in sorted({*self._environment, *os.environ} - {*self.spawn.late_variables}):
            if self._environment.get(name) != os.environ.get(name) and not name.startswith("MEDUSA_"):
                return f"the engine sets {name} otherwise than at capture"
        changed = (what for what, now in _inheritance().items() if self._inheritance[what] != now)
        return next((f"the engine has changed {what}" for what in changed), None)

    def hand_over(self, request: spawning.Request) -> int | None:
        """Returns the child's process id, or says why it cannot stand for the spawn and returns None."""
        import _medusa_startup as plan

        try:
            if (reason := self._objection(request)) is None:
                for limit in _LIMITS:
                    if resource.prlimit(self._process.pid, limit) != resource.getrlimit(limit):
                        resource.prlimit(self._process.pid, limit, resource.getrlimit(limit))
                message = pickle.dumps(HandOver(request, dict(os.environ), sys.path, ignored_signals()))
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", request.descriptors))
                self._socket.sendmsg([message[:1]], [rights], socket.MSG_NOSIGNAL)
                self._socket.sendall(message[1:], socket.MSG_NOSIGNAL)
                self._socket.close()
                self._process.returncode = 0  # from here on, it is for `multiprocessing` to wait for it
                freezing.freeze_imports()
                return self._process.pid
        except OSError as error:
            reason = f"its standby cannot be reached ({error})"
        plan.log(f"the process for {request.function} starts normally: {reason}.")
        self.dismiss()
        return None

    def dismiss(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


def start_standbys(spawns: list[Spawn], program: Program) -> None:
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * RESERVED_DESCRIPTORS:
        return  # a standby would have too few descriptors left
    waiting: list[_Standby] = []
    lock = threading.RLock()

    def offer(request: spawning.Request) -> int | None:
        with lock:
            standby = next((one for one in waiting if one.spawn.name == request.name), None)
            if standby is None:
                return None
            waiting.remove(standby)
            return standby.hand_over(request)

    def dismiss_all() -> None:
        with lock, contextlib.suppress(OSError):
            while waiting:
                waiting.pop().dismiss()

    spawning.intercept(offer)
    atexit.register(dismiss_all)
    os.register_at_fork(before=dismiss_all)  # an engine that forks its children has no use for them
    for spawn in spawns:
        if not spawn.is_ruled_out(os.environ):
            waiting.append(_Standby(spawn, program))
