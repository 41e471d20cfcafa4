"""A standby's program: it imports, waits for the hand-over, and then becomes the child."""

import ctypes
import fcntl
import importlib
import multiprocessing.spawn
import os
import pickle
import select
import signal
import socket
import sys
from typing import Any

import _medusa_startup as plan

from medusa_cuda.engines.standbys import expected, freezing, parent, variables

# An engine may download its model first. After this, a standby gives back its memory.
_PATIENCE_SECONDS = 600
_PR_SET_PDEATHSIG = 1


def _at_parents_end(number: int) -> None:
    """Asks Linux for this signal when the parent ends. 0 withdraws the request."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def _above_reserved(descriptor: int) -> int:
    moved: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, parent.RESERVED_DESCRIPTORS)
    os.close(descriptor)
    return moved


def _reserve_descriptors() -> list[int]:
    """Takes every free number that the child could be given, so that no import opens a file there."""
    reserved = []
    while (number := os.open(os.devnull, os.O_RDONLY)) < parent.RESERVED_DESCRIPTORS:
        reserved.append(number)
    os.close(number)
    return reserved


def _import(spawn: expected.Spawn, program: parent.Program, reads: variables.Reads) -> None:
    """Imports what the child would."""
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # as in any child, the main module may not start processes
    with reads.watching():
        multiprocessing.spawn.prepare({"sys_path": program.path[:], "sys_argv": program.arguments[:]})
        multiprocessing.spawn.prepare(program.main)
        if sys.argv[0] == "-m":  # the parent had not yet found its main module
            sys.argv[0] = vars(sys.modules["__main__"])["__file__"]
        for module in spawn.modules:
            importlib.import_module(module)
    del process._inheriting
    freezing.freeze_imports()


def _receive(connection: socket.socket) -> tuple[parent.HandOver, list[int]] | None:
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    if not waiting.poll(_PATIENCE_SECONDS * 1000):
        connection.shutdown(socket.SHUT_RD)  # a hand-over has either arrived by now, or will fail
    first, descriptors, _, _ = socket.recv_fds(connection, 1, parent.RESERVED_DESCRIPTORS)
    if not first:
        return None
    with connection, connection.makefile("rb") as rest:
        return pickle.loads(first + rest.read()), list(map(_above_reserved, descriptors))


def _changed_path(program: parent.Program, wanted: list[str]) -> bool:
    """The parent may have added folders at the end, where they hide nothing that has been imported."""
    last = max((place for place, entry in enumerate(wanted) if entry in program.path), default=0)
    return not {*wanted[:last]} <= {*sys.path} <= {*wanted}


def _take_variables(wanted: dict[str, str], at_start: dict[str, str], reads: variables.Reads) -> str | None:
    """Sets the variables that were not known at the start, or returns why it is too late for one."""
    for name in sorted({*wanted, *at_start}):
        if wanted.get(name) in (at_start.get(name), os.environ.get(name)):
            continue
        if reads.may_include(name) or os.environ.get(name) != at_start.get(name):
            return f"its imports depend on {name}, which the engine sets later"
        if name in wanted:
            os.environ[name] = wanted[name]
        else:
            del os.environ[name]
    return None


def _take_signals(wanted: set[int], at_start: dict[int, object]) -> None:
    """`at_start` holds each signal's handler before the imports. One that they have set stays."""
    for number in wanted ^ parent.ignored_signals():
        if signal.getsignal(number) == at_start[number]:
            usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if number in wanted else usual)


def main(descriptor: int, parents_id: int) -> None:
    _at_parents_end(signal.SIGKILL)  # the socket's closing would be noticed only after the imports
    if os.getppid() != parents_id:
        os._exit(1)
    connection = socket.socket(fileno=_above_reserved(descriptor))
    length = int.from_bytes(connection.recv(8, socket.MSG_WAITALL), "little")
    spawn, program = pickle.loads(connection.recv(length, socket.MSG_WAITALL))
    at_start, arguments = dict(os.environ), sys.argv[:]
    handlers: dict[int, object] = {number: signal.getsignal(number) for number in signal.valid_signals()}
    reserved, reads, reason = _reserve_descriptors(), variables.Reads(), None
    try:
        try:
            if children := expected.read(spawn.name):
                late = spawn.late_variables  # which reach the children late too
                children = [one._replace(late_variables=late + one.late_variables) for one in children]
                parent.start_standbys(children, program)
            _import(spawn, program, reads)
        except (Exception, SystemExit) as error:
            reason = f"importing ahead failed ({error!r})"
        received = _receive(connection)
    except KeyboardInterrupt:  # the parent has had it too, and reports it
        received = None
    if received is None:
        os._exit(1)

    _at_parents_end(0)
    (request, environment, path, ignored), descriptors = received
    # Python itself ignores these two in every process.
    _take_signals(ignored | {signal.SIGPIPE, signal.SIGXFSZ}, handlers)
    for number in reserved:
        os.close(number)
    for given, number in zip(descriptors, request.descriptors, strict=True):
        os.dup2(given, number)
        os.close(given)
    if reason is None and _changed_path(program, path):
        reason = "the engine has changed sys.path"
    if (reason := reason or _take_variables(environment, at_start, reads)) is not None:
        plan.log(f"the process for {request.function} starts normally: {reason}.")
        os.closerange(parent.RESERVED_DESCRIPTORS, os.sysconf("SC_OPEN_MAX"))
        os.execve(request.command[0], request.command, environment)
    sys.argv = arguments
    exec(request.command[-2], {"__name__": "__main__"})
