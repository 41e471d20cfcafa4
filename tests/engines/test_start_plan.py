"""The parts of the start plan that run inside Python: bytecode, results, the garbage collector, and standbys.

The programs here use no GPU. Each prints what it saw, which must be the same with and without Medusa.
"""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from conftest import MEDUSA, saved_bytes


class Program:
    def __init__(self, folder, *arguments, **modules):
        self.folder, self.command = folder, [sys.executable, *arguments]
        self.archive = folder / "plan.medusa"
        (folder / "tmp").mkdir()
        self.write(**modules)

    def write(self, **modules):
        for name, source in modules.items():
            (self.folder / f"{name}.py").write_text(textwrap.dedent(source))

    def _run(self, prefix, variables):
        environment = os.environ | {"TMPDIR": str(self.folder / "tmp")} | variables
        done = subprocess.run(
            [*prefix, *self.command],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        self.log = done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def normal(self, **variables):
        return self._run([], variables)

    def capture(self, **variables):
        self._run([MEDUSA, "capture", "-o", self.archive, "--"], variables)
        return self

    def restore(self, **variables):
        return self._run([MEDUSA, "run", self.archive, "--"], variables)


def test_the_programs_own_sitecustomize_and_path_are_kept(tmp_path):
    main = "import json, sys, sitecustomize; print(json.dumps([sitecustomize.OWN, sys.path]))"
    program = Program(tmp_path, "main.py", main=main, sitecustomize="OWN = 7")
    own = {"PYTHONPATH": str(tmp_path)}
    assert program.capture(**own).restore(**own) == program.normal(**own)


COMPILING = """
    import json, sys
    sys.dont_write_bytecode = True
    compiled = []
    sys.addaudithook(lambda event, details: event == "compile" and compiled.append(details[1]))
    import lacking
    print(json.dumps([lacking.value(), lacking.value.__code__.co_filename, lacking.__file__ in compiled]))
"""


@pytest.fixture
def compiling(tmp_path):
    return Program(tmp_path, "main.py", main=COMPILING, lacking="def value(): return 11").capture()


def test_missing_bytecode_comes_from_the_archive(compiling):
    path = str(compiling.folder / "lacking.py")
    assert compiling.normal() == [11, path, True]
    assert compiling.restore() == [11, path, False]
    assert compiling.restore(MEDUSA_PLAN_OFF="bytecode") == [11, path, True]
    assert compiling.restore(PYTHONOPTIMIZE="1") == [11, path, True]


def test_bytecode_follows_a_source_that_has_moved(compiling):
    moved = compiling.folder / "moved"
    moved.mkdir()
    (compiling.folder / "lacking.py").rename(moved / "lacking.py")
    assert compiling.restore(PYTHONPATH=str(moved)) == [11, str(moved / "lacking.py"), False]


def test_a_changed_source_is_compiled_though_its_size_and_time_are_the_same(compiling):
    source = compiling.folder / "lacking.py"
    before = source.stat()
    compiling.write(lacking="def value(): return 22")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiling.restore() == [22, str(source), True]


def test_a_damaged_pack_gives_the_right_code(compiling):
    compiling.restore()
    (pack,) = compiling.folder.glob("tmp/**/bytecode.*")
    whole = pack.read_bytes()
    pack.chmod(0o644)
    for place in range(len(whole) - 1, max(len(whole) - 300, 0), -37):
        pack.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        assert compiling.restore()[0] == 11


DATACLASSES = """
    import dataclasses, json, os, sys
    compiled = []
    sys.addaudithook(lambda event, details: event == "compile" and compiled.append(details[0]))
    fields = [("wingspan", int, int(os.environ.get("DEFAULT", 1))), (os.environ.get("FIELD", "y"), int, 2)]
    Point = dataclasses.make_dataclass("Point", fields, order=True, frozen=True)
    print(json.dumps([repr(Point()), Point(0) < Point(), any(b"wingspan" in one for one in compiled)]))
"""


def test_the_methods_of_dataclasses_come_from_the_archive(tmp_path):
    program = Program(tmp_path, "main.py", main=DATACLASSES).capture()
    assert program.normal() == ["Point(wingspan=1, y=2)", True, True]
    assert program.restore() == ["Point(wingspan=1, y=2)", True, False]
    assert program.restore(DEFAULT="-1") == ["Point(wingspan=-1, y=2)", False, False]
    assert program.restore(FIELD="z") == ["Point(wingspan=1, z=2)", True, True]
    assert program.restore(MEDUSA_PLAN_OFF="bytecode") == program.normal()
    assert b"wingspan" not in saved_bytes(program.archive)


# A stand-in for Triton, whose key is the text of a file in its package. EXTRA stands for other inputs.
TRITON = """
    import functools, os, pathlib
    calls = 0

    @functools.lru_cache
    def triton_key():
        global calls
        calls += 1
        import triton.lazy
        return [pathlib.Path(__file__).parents[1].joinpath("library").read_text(), EXTRA]
"""
KEYING = """
    import json, sys
    from triton.runtime import cache
    key = cache.triton_key()
    print(json.dumps([key, key is cache.triton_key() and "triton.lazy" in sys.modules, cache.calls]))
"""


def keying(folder, extra="0"):
    (folder / "triton/runtime").mkdir(parents=True)
    (folder / "triton/library").write_text("one")
    empty = dict.fromkeys(("triton/__init__", "triton/lazy", "triton/runtime/__init__"), "")
    modules = empty | {"triton/runtime/cache": TRITON.replace("EXTRA", extra)}
    return Program(folder, "main.py", main=KEYING, **modules).capture()


def test_a_result_comes_from_the_archive_while_its_files_are_the_same(tmp_path):
    program = keying(tmp_path)
    assert program.normal() == program.restore(MEDUSA_PLAN_OFF="caches") == [["one", 0], True, 1]
    assert program.restore() == [["one", 0], True, 0]
    (tmp_path / "triton/added").touch()
    assert program.restore() == [["one", 0], True, 1]
    (tmp_path / "triton/added").unlink()
    assert program.restore() == [["one", 0], True, 0]
    (tmp_path / "triton/library").write_text("two")
    assert program.restore() == [["two", 0], True, 1]


def test_a_damaged_result_is_computed_again(tmp_path):
    program = keying(tmp_path)
    program.restore()
    (pack,) = tmp_path.glob("tmp/**/results.*")
    pack.chmod(0o644)
    pack.write_bytes(pack.read_bytes().replace(b"one", b"two"))
    assert program.restore()[0] == ["one", 0]


@pytest.mark.parametrize(
    "extra", ["os.getenv('SALT')", "open('main.py').read(1)", "type('Text', (str,), {})('a')"]
)
def test_a_result_that_has_other_inputs_or_types_is_not_carried(tmp_path, extra):
    program = keying(tmp_path, extra)
    assert program.restore(SALT="new") == program.normal(SALT="new")


def test_the_list_of_distributions_follows_what_is_installed(tmp_path):
    def install(name):
        (tmp_path / f"site/{name}-1.dist-info").mkdir(parents=True)
        (tmp_path / f"site/{name}-1.dist-info/METADATA").write_text(f"Name: {name}\n")
        (tmp_path / f"site/{name}-1.dist-info/RECORD").write_text(f"{name}_module.py,,\n")
        (tmp_path / f"site/{name}_module.py").touch()

    main = """
        import importlib.metadata, json, sys
        sys.path[:] = ["site", *(one for one in sys.path if "-packages" not in one)]
        opened = []
        sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
        found = importlib.metadata.packages_distributions()
        was_read = "site/a-1.dist-info/RECORD" in opened
        print(json.dumps([found.get("a_module"), found.get("b_module"), was_read]))
    """
    install("a")
    program = Program(tmp_path, "main.py", main=main).capture()
    assert program.restore() == [["a"], None, False]
    (tmp_path / "site/a_module.py").unlink()
    assert program.restore() == program.normal()
    install("b")
    assert program.restore()[1:] == [["b"], True]


COLLECTING = """
    import gc, json, sys, weakref
    collected = []
    gc.callbacks.append(lambda phase, details: phase == "stop" and collected.append(details["collected"]))
    if "freeze" in sys.argv:
        gc.freeze()
    import littering
    during = sum(collected)
    gc.collect()
    state = [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 2000, littering.watched() is None]
    print(json.dumps({"during": during, "state": state}))
"""
LITTERING = """
    import gc, sys, weakref
    class Loop:
        def __init__(self): self.self = self
    watched = weakref.ref(Loop())
    gc.set_threshold(900, 9, 9)
    for _ in range(500):
        for _ in range(100): Loop()
        import empty
        del sys.modules["empty"]
"""


def test_imports_are_spared_collections_and_the_collector_is_as_the_program_left_it(tmp_path):
    program = Program(tmp_path, "main.py", main=COLLECTING, littering=LITTERING, empty="").capture()
    normal, restored = program.normal(), program.restore()
    assert restored["state"] == normal["state"] == [True, [900, 9, 9], False, True]
    assert restored["during"] < 5_000 < 45_000 < normal["during"]
    assert program.restore(MEDUSA_PLAN_OFF="gc")["during"] > 45_000
    program.command.append("freeze")
    assert program.restore()["state"] == [True, [900, 9, 9], True, True]


def test_no_signal_is_lost_while_garbage_is_collected(tmp_path):
    main = """
        import signal
        def interrupt(*_): raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        caught = 0
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                kept = []
                for _ in range(10_000_000): kept.append([])
            except KeyboardInterrupt:
                caught += 1
        print(caught)
    """
    assert Program(tmp_path, "main.py", main=main).capture().restore() == 40


def test_a_program_that_has_replaced_its_path_still_imports(tmp_path):
    main = "import sys; sys.dont_write_bytecode = True; sys.path[1:] = []; import own; print(own.VALUE)"
    assert Program(tmp_path, "main.py", main=main, own="VALUE = 5").capture().restore() == 5


# An engine that spawns a worker, which spawns one of its own. TOY names a change that it makes before that.
TOY = """
    import json, multiprocessing, os, resource, signal, sys, time
    from medusa_cuda.engines import standbys

    if __name__ == "__main__":
        import worker
        standbys.note_spawns("toy")
        os.environ.setdefault("TOY_METHOD", "spawn")
        os.environ |= {"TOY_THREADS": "1", "TOY_RUN": str(time.time_ns()), "TOY_API_KEY": "hunter-two"}
        resource.setrlimit(resource.RLIMIT_NOFILE, (777, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        exec(os.environ.get("TOY", ""))
        print(json.dumps(worker.ask(1)))
"""
WORKER = """
    import multiprocessing, os, resource, signal, sys
    from medusa_cuda.engines import standbys

    THREADS = os.environ.get("TOY_THREADS")
    SAW_RUN = os.environ.get("TOY_READS_RUN") and "TOY_RUN" in os.environ
    SAW_COPY = os.environ.get("TOY_COPIES") and os.environ.copy().get("TOY_RUN") is not None
    import listing
    OPEN = open(__file__)
    if os.environ.get("TOY_NEEDS_KEY") and "--multiprocessing-fork" in sys.orig_argv:
        assert os.system("printenv TOY_API_KEY >/dev/null") == 0

    def work(pipe, depth, run):
        standbys.note_spawns("toy")
        with open("/proc/self/cmdline") as file:
            was_standby = "standbys" in file.read()
        seen = [
            THREADS, SAW_RUN, SAW_COPY, listing.FOUND,
            os.environ["TOY_RUN"] == run, os.environ["TOY_API_KEY"], OPEN.read(7), sys.path,
            resource.getrlimit(resource.RLIMIT_NOFILE), os.getcwd(), os.umask(0o22), sys.argv,
            os.getppid() == multiprocessing.parent_process().pid,
            [repr(signal.getsignal(one)) for one in (signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)],
        ]
        pipe.send([{"seen": seen, "was_standby": was_standby}, *(ask(depth - 1) if depth else [])])
        sys.exit(3)

    def ask(depth):
        context = multiprocessing.get_context(os.environ["TOY_METHOD"])
        ours, theirs = context.Pipe()
        child = context.Process(target=work, args=(theirs, depth, os.environ["TOY_RUN"]))
        child.start()
        theirs.close()
        answer = ours.recv()
        child.join()
        assert child.exitcode == 3
        return answer
"""


MODULES = {
    "worker": WORKER,
    "listing": "import os; FOUND = [name for name, _ in os.environ.items() if name.startswith('OTHER_')]",
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("toy"), "-m", "toy", toy=TOY, **MODULES).capture()


def standbys_used(toy, **variables):
    normal, restored = toy.normal(**variables), toy.restore(**variables)
    assert [one["seen"] for one in restored] == [one["seen"] for one in normal]
    return [one["was_standby"] for one in restored]


def test_standbys_stand_for_children_and_grandchildren(toy):
    assert standbys_used(toy) == [True, True], toy.log
    assert "medusa:" not in toy.log
    assert b"hunter-two" not in saved_bytes(toy.archive)


def test_children_that_several_threads_spawn_are_all_noted(tmp_path):
    at_once = """
import concurrent.futures, pathlib
def replace(path, target, original=pathlib.Path.replace):
    time.sleep(0.1)
    return original(path, target)
pathlib.Path.replace = replace
list(concurrent.futures.ThreadPoolExecutor(3).map(worker.ask, [0] * 3))
"""
    toy = Program(tmp_path, "-m", "toy", toy=TOY, **MODULES).capture(TOY=at_once)
    assert "will not import ahead" not in toy.log


@pytest.mark.parametrize("variables", [{"MEDUSA_PLAN_OFF": "imports"}, {"TOY_METHOD": "fork"}])
def test_no_standby_is_used_where_none_is_wanted(toy, variables):
    assert standbys_used(toy, **variables) == [False, False]
    assert "medusa:" not in toy.log


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"TOY": "os.environ['TOY_THREADS'] = '2'"}, "sets TOY_THREADS otherwise"),
        ({"TOY": "os.environ['OMP_PLACES'] = 'cores'"}, "sets OMP_PLACES otherwise"),
        ({"TOY": "os.umask(0o77)"}, "Umask"),
        ({"TOY": "os.chdir('/')"}, "working folder"),
        ({"TOY": "sys.path.insert(0, '/nowhere')"}, "sys.path"),
        ({"TOY": "sys.argv.append('--ranks=2')"}, "sys.argv"),
        ({"TOY": "held = [open(__file__) for _ in range(300)]"}, "a descriptor above"),
        ({"TOY_READS_RUN": "1"}, "its imports depend on TOY_RUN"),
        ({"TOY_COPIES": "1"}, "its imports depend on TOY_"),
        ({"TOY_NEEDS_KEY": "1"}, "importing ahead failed"),
    ],
)
def test_a_child_that_would_begin_otherwise_starts_normally(toy, variables, reason):
    assert standbys_used(toy, **variables) == [False, False]
    assert "the process for worker.work starts normally" in toy.log and reason in toy.log


FREEZING = """
    import gc, json, weakref
    from medusa_cuda.engines import standbys
    from medusa_cuda.engines.standbys import freezing

    class Loop:
        def __init__(self): self.self = self
    def is_examined(thing):
        return any(one is thing for one in gc.get_objects())

    imported = Loop()
    freezing.freeze_imports()
    later, dying = Loop(), Loop()
    watched = weakref.ref(dying)
    with standbys.imports_kept_frozen():
        gc.freeze()
        del dying
        gc.unfreeze()
        gc.collect()
        seen = [is_examined(imported), is_examined(later), watched() is None]
        gc.freeze()
    seen.append(is_examined(later))
    gc.unfreeze()
    print(json.dumps([*seen, is_examined(imported)]))
"""


def test_an_engine_that_unfreezes_collects_its_garbage_and_not_the_imports(tmp_path):
    program = Program(tmp_path, "main.py", main=FREEZING).capture()
    assert program.restore() == [False, True, True, False, True]
    assert program.restore(MEDUSA_PLAN_OFF="gc") == [True, True, True, False, True]


def test_a_standby_that_was_killed_is_replaced(toy):
    children = "open(f'/proc/self/task/{os.getpid()}/children').read().split()"
    ending = "os.kill(one, 9); os.waitid(os.P_PID, one, os.WEXITED | os.WNOWAIT)"
    kill = f"for one in map(int, {children}): {ending}"
    assert standbys_used(toy, TOY=kill) == [False, False]


def test_a_standby_ignores_the_signals_that_its_parent_has_come_to_ignore(toy, monkeypatch):
    monkeypatch.setattr(toy, "command", ["sh", "-c", 'trap "" INT && exec "$@"', "sh", *toy.command])
    change = "signal.signal(signal.SIGINT, print); signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert standbys_used(toy, TOY=change) == [True, True]


def test_an_engine_with_few_descriptors_gets_no_standbys(toy, monkeypatch):
    monkeypatch.setattr(toy, "command", ["sh", "-c", 'ulimit -Sn 252 && exec "$@"', "sh", *toy.command])
    assert standbys_used(toy) == [False, False]


def test_a_script_of_the_users_gets_no_standbys(tmp_path):
    script = Program(tmp_path, "mine.py", mine=TOY, **MODULES).capture()
    assert standbys_used(script) == [False, False]
