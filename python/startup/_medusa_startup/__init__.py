"""The parts of the start plan that run inside Python. docs/start-plan.md describes them.

Every Python process of a start imports this, so it imports as little as it can.
"""

import os
import sys

folder = ""  # where capture's starts leave what later starts read
environment_at_start: dict[str, str] = {}
# The name of the script or module that this interpreter was started to run.
program = os.path.basename(sys.orig_argv[-len(sys.argv)]) if sys.orig_argv else ""


def is_recording() -> bool:
    return "MEDUSA_JOURNAL" in os.environ and "MEDUSA_ARCHIVE" not in os.environ


def is_on(part: str) -> bool:
    turned_off = {word.strip() for word in os.environ.get("MEDUSA_PLAN_OFF", "").split(",")}
    return bool(folder) and not turned_off & {part, "all"}


def spawns_file(process: str) -> str:
    """Where an engine's plugin lists the children of a program, or of a child with that name."""
    return os.path.join(folder, "spawns", f"{process}.json")


def log(message: str) -> None:
    """Writes a line to standard error. SIGPIPE is blocked meanwhile, so a broken pipe ends nothing."""
    import signal

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        if sys.__stderr__ is not None:  # otherwise descriptor 2 may be a file of the program's
            os.write(2, os.fsencode(f"medusa: {message}\n"))
    except OSError:
        signal.sigtimedwait([signal.SIGPIPE], 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _pack(name: str) -> str:
    return os.path.join(folder, f"{name}.{sys.implementation.cache_tag}")


def _carry_bytecode() -> None:
    from _medusa_startup import bytecode

    bytecode.carry_modules(_pack("bytecode"), is_recording())
    bytecode.carry_dataclasses(_pack("dataclasses"), is_recording())


def _carry_results() -> None:
    from _medusa_startup import results

    results.install(_pack("results"), is_recording())


def _spare_collections() -> None:
    from _medusa_startup import collector

    # Recording starts get this too, so that all starts free their garbage at the same moments. Those moments
    # decide where PyTorch puts later tensors.
    collector.install()
    if is_recording():  # an archive whose start cache holds no file leaves Python alone
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(os.path.join(folder, "was-used"), os.O_WRONLY | os.O_CREAT, 0o644))


def _import_ahead() -> None:
    if not is_recording() and os.path.isfile(spawns_file(program)):
        from medusa_cuda.engines import standbys

        standbys.begin()


def begin() -> None:
    global folder
    if folder or not os.environ.get("MEDUSA_START_CACHE"):
        return
    folder = os.path.join(os.environ["MEDUSA_START_CACHE"], "python")
    environment_at_start.update(os.environ)
    for part, start in (
        ("bytecode", _carry_bytecode),
        ("caches", _carry_results),
        ("gc", _spare_collections),
        ("imports", _import_ahead),
    ):
        try:
            if is_on(part):
                start()
        except Exception as error:
            log(f'{sys.executable} starts without the part "{part}" of the start plan: {error!r}')
