"""Digests of all that a stage could have read on the host, and what the stage itself changed there."""

import json
import os
import re
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from medusa_cuda.api import Range
from medusa_cuda.torch import (
    _code,
    _layout,
    _may_differ,
    _noise,
    _paths,
    _rewalk,
    _scratch,
    _sources,
    _surroundings,
    _tracking,
)
from medusa_cuda.torch._paths import Roots
from medusa_cuda.torch._rewalk import Table, whole_digest
from medusa_cuda.torch._values import ORDER, Place, Split, Walk, digest

# PyTorch reads these whenever a module is called.
_ALWAYS_READ = ("forward", "training", "_forward_hooks", "_forward_pre_hooks", "__wrapped__", "data")
# Code that uses one of these may read an attribute without naming it.
_REFLECTION = frozenset(
    [
        "getattr",
        "vars",
        "__dict__",
        "__getattribute__",
        "attrgetter",
        "asdict",
        "astuple",
        "format",
        "format_map",
        "eval",
    ]
)
_COMPILERS = ("/torch/_dynamo/convert_frame.py", "/triton/compiler/compiler.py")

# What earlier stages changed. It is different after those stages are skipped, so later ones leave it out.
_changed_by_stages: set[Place] = set()
_saved_files: set[str] = set()  # an earlier stage checks these, and a stage restores only after that one


class Fingerprint(NamedTuple):
    methods: list[str]
    names: list[str] | None
    opens_libraries: bool
    left_out: list[str]
    whole: str  # the digest of the whole table
    parts: bytes  # the digest of each value by its path, compressed. Only a miss needs them.
    variables: dict[str, str]
    files: dict[str, str]  # of installed packages
    has_compiled: bool
    skipped: tuple[str, ...] | None = None  # as for a `Walk`
    constants: Sequence[tuple[str, str, str]] = ()  # see `_surroundings.constants_read`
    # If given, `whole` and `parts` leave out what lies inside modules, and these two cover that.
    inner: tuple[str, bytes] | None = None


def _all_roots(roots: Roots, methods: Collection[str]) -> Roots:
    hooks = vars(torch.nn.modules.module)
    return {
        **roots,
        **{name: hooks.get(name) for name in ("_global_forward_hooks", "_global_forward_pre_hooks")},
        **_surroundings.replaced_functions(methods),
    }


def streams_in(roots: Roots) -> list[torch.cuda.Stream]:
    return list(_Snapshot.of(roots, _methods_of(roots)).streams.values())


def _parts(table: dict[str, str]) -> bytes:
    return zlib.compress(json.dumps({path: digest(text) for path, text in table.items()}).encode())


def _variables_read(trace: _code.Trace) -> dict[str, str]:
    return {
        name: digest(_may_differ.variable(name, value))
        for name, value in sorted(trace.variables.items())
        if name not in _code.written
    }


class Comparison:
    """Walks this start's objects as the capture walked its own."""

    def __init__(self, saved: Fingerprint, roots: Roots) -> None:
        self._saved = saved
        roots = _all_roots(roots, saved.methods)
        self._tables: list[tuple[Table, str, bytes]]  # each with the saved `whole` and `parts`
        if saved.inner is not None:
            rules = _rewalk.Rules(saved.methods, saved.names, saved.opens_libraries)
            outer, inner, streams = _rewalk.find(rules, saved.left_out, roots)
            self._tables = [(outer, saved.whole, saved.parts), (inner, *saved.inner)]
        else:
            walk = Walk(
                set(saved.methods),
                None if saved.names is None else set(saved.names),
                set(saved.left_out),
                opens_libraries=saved.opens_libraries,
                skipped=saved.skipped,
            ).run(roots)
            self._tables, streams = [(Table(walk.table), saved.whole, saved.parts)], walk.streams
        self.streams = list(streams.values())

    def changed_surroundings(self) -> str | None:
        for name, was in self._saved.files.items():
            if _sources.installed_digest(name) != was:
                return f"the source of {name} has changed"
        for name, was in self._saved.variables.items():
            if digest(_may_differ.variable(name, os.environ.get(name))) != was:
                return f"environment variable {name} has changed since capture"
        return None

    def _changed_constants(self) -> Iterator[str]:
        for module, name, was in self._saved.constants:
            if _surroundings.constant(module, name) not in (was, None):
                yield f"{module}.{name}"

    def changed_value(self, *, may_find_noise: bool) -> str | None:
        """With `may_find_noise`, capture's checking start takes each difference for noise."""
        for path in self._changed_constants():
            if not _noise.covers(path, is_in_both=True, may_be_new=may_find_noise):
                return f"{path} has changed since capture"
        for table, whole, parts in self._tables:
            if whole not in (table.whole, table.matches):
                was = json.loads(zlib.decompress(parts))
                if (change := self._change(was, table.entries, may_find_noise=may_find_noise)) is not None:
                    return change
                table.matches = whole
        return None

    @staticmethod
    def _change(was: dict[str, str], now: dict[str, str], *, may_find_noise: bool) -> str | None:
        paths = [path for path, text in now.items() if was.get(path) != digest(text)]
        paths += (path for path in was if path not in now)
        # A new or a missing key also changes the order, and says more.
        for path in sorted(paths, key=lambda path: path.endswith(ORDER)):
            if _noise.covers(path, is_in_both=path in was and path in now, may_be_new=may_find_noise):
                continue
            if path not in now:
                return f"{path} was there at capture, and is gone"
            return f"{path} {'has changed' if path in was else 'is new'} since capture"
        return None


class _Seen(NamedTuple):
    path: str
    text: str
    is_quiet: bool  # changing it is no effect that later code depends on
    pinned: Range | None


class _Snapshot(Walk):
    """Every value by the object that holds it, so that it can be recognised by another path."""

    _found: dict[Place, tuple[str, tuple[bool, Range | None]]]
    _holders: dict[str, int]

    @classmethod
    def of(cls, roots: Roots, methods: set[str]) -> "_Snapshot":
        walk = cls(methods, None)
        walk._found, walk._holders = {}, {}
        walk.run(_all_roots(roots, methods))
        return walk

    def admits(self, path: str, place: Place, thing: Any, in_library: bool) -> bool:
        is_quiet = in_library or isinstance(thing, types.ModuleType) or _is_incidental(place, thing)
        self._found.setdefault(_settled(place), (path, (is_quiet, _pinned(thing))))
        self._holders[path] = id(thing)
        return True

    def values(self) -> dict[Place, _Seen]:
        # An object has its full description only at the first path that leads to it.
        first: dict[int, str] = {}
        for path, identity in self._holders.items():
            first.setdefault(identity, self.table[path])
        return {
            place: _Seen(path, first[self._holders[path]] if text.startswith("same as ") else text, *facts)
            for place, (path, facts) in self._found.items()
            for text in (self.table[path],)
        }


def _settled(place: Place) -> Place:
    """A variable's key is its place already, since many functions can share the variable."""
    return place[1] if type(place[1]) is tuple else place


def _is_incidental(place: Place, thing: Any) -> bool:
    if _paths.is_tensor(thing) and thing.is_cpu and _paths.view_of(thing) and _scratch.is_scratch(thing):
        return True
    return _may_differ.covers_value(str(_settled(place)[1]).strip("'"), thing)


def _pinned(thing: Any) -> Range | None:
    view = _paths.view_of(thing) if _paths.is_tensor(thing) and thing.is_cpu else None
    return view and Range(view.address, _tracking.extent(thing))


def _is_only_written(path: str, names_used: set[str]) -> bool:
    """Whether the path ends in a variable that no code reads, or in an item of one."""
    variable = re.search(r" > (\w+)(\[[^\]]*\])?$", path)
    return variable is not None and variable[1] not in names_used


class _Final(Walk):
    """Makes the table that a later start must match, and lists the paths that it leaves out."""

    used: list[Range]
    omitted: list[str]
    names_used: set[str]
    first_counts: dict[Place, str]  # a later start is compared before the stage has advanced these

    def admits(self, path: str, place: Place, thing: Any, in_library: bool) -> bool:
        if _settled(place) in self.first_counts and not _is_incidental(place, thing):
            self.table[path] = self.first_counts[_settled(place)]
            return False
        pinned = _pinned(thing)  # a graph that points into it reads it anew at each replay
        if (
            _settled(place) in _changed_by_stages
            or _is_incidental(place, thing)
            or _is_only_written(path, self.names_used)
            or (pinned and _layout.any_overlap([pinned], self.used))
        ):
            self.omitted.append(path)
            return False
        return True


def _names_in(codes: Iterable[types.CodeType]) -> set[str]:
    return {name for code in codes for name in _code.names_read(code)}


def _methods_of(roots: Roots, skipped: tuple[str, ...] | None = None) -> set[str]:
    """The names that the callable's code reads, and those that the methods with these names read in turn."""
    names = set(_ALWAYS_READ)
    while more := _names_in(Walk(names, None, skipped=skipped).run(_all_roots(roots, names)).codes) - names:
        names |= more
    return names


def _count(text: str | None) -> float | None:
    """The whole number that a table's text stands for. An absent value has counted nothing."""
    if text is None:
        return 0
    if text.startswith("list of "):
        return int(text.split()[2])
    if text.startswith(("0x", "-0x")):
        return int(text, 16)
    return float(text) if re.fullmatch(r"\d+\.0", text) else None


def _is_tally(before: str | None, between: str | None, after: str | None, *, repeats: bool) -> bool:
    """Whether a change is that of a counter or a log, which each call advances."""
    if repeats:
        return before != between != after and (_count(after) is not None or str(after).startswith("tensor"))
    was, now = _count(before), _count(after)
    return was is not None and now is not None and now > was and not str(after).endswith(".0")


class Watch:
    """Follows one stage of a recording start. It keeps none of the program's tensors alive."""

    def __init__(self, roots: Roots) -> None:
        self._roots, self._methods = roots, _methods_of(roots)
        first = _Snapshot.of(roots, self._methods)
        self.streams = first.streams
        self._codes = first.codes
        self._states = [first.values()]
        self._lasting: dict[Place, _Seen] = {}
        self._first_counts: dict[Place, str] = {}  # of the counters that no earlier stage has advanced
        self.trace = _code.Trace()

    def note_state(self) -> None:
        """Call it after the warm-up, if there is one, and after the stage's work."""
        self._states.append(_Snapshot.of(self._roots, self._methods).values())

    def _names(self) -> tuple[set[str] | None, bool]:
        """The attributes that the stage could have read, as `names` and `opens_libraries` of a `Walk`."""
        ran = [code for code in self.trace.codes if not _sources.is_framework_file(code.co_filename)]
        reached = [code for code in self._codes if not _sources.is_framework_file(code.co_filename)]
        # Compilers run helper packages and generated code, which never see the program's objects.
        packages = {_sources.package_of(code.co_filename) for code in reached}
        near = [code for code in ran if _sources.package_of(code.co_filename) in packages - {None}]
        reflecting = [code for code in (*near, *reached) if _REFLECTION & _code.names_read(code)]
        if not self.trace.is_complete or any(map(_code.is_own, reflecting)):
            return None, True
        layers = [code for code in self.trace.codes if "/torch/nn/" in code.co_filename]
        to_streams = (name for path in self.streams for name in re.findall(r"\w+", path))
        return self._methods | _names_in((*ran, *layers)) | set(to_streams), bool(reflecting)

    def sort_changes(self, *, repeats: bool) -> None:
        """A change that each call repeats is a counter or a log, and later stages leave it out. Any other
        sets something up for good. `repeats` says that the warm-up and the work call the same function."""
        first, middle, last = self._states[0], self._states[-2], self._states[-1]
        read = self._methods | _names_in(
            code for code in self.trace.codes if not _sources.is_framework_file(code.co_filename)
        )
        used = self._names_used()
        settled: list[str] = []  # the paths of changed values, whose members need no verdict of their own
        for place in last | first:
            states = first.get(place), middle.get(place), last.get(place)
            before, between, after = (one and one.text for one in states)
            seen = states[2] or states[0]
            if seen is None or before == after:
                continue
            if any(seen.path.startswith(path) and seen.path[len(path) :][:1] in ".[ " for path in settled):
                continue
            settled.append(seen.path)
            is_tally = _is_tally(before, between, after, repeats=repeats)
            is_first = is_tally and place not in _changed_by_stages
            if is_first and before and before.startswith("0x") and str(place[1]).strip("'") in used:
                self._first_counts[place] = before
            is_unread = seen.path.endswith(f".{place[1]}") and place[1] not in read
            is_unread |= _is_only_written(seen.path, used)
            is_quiet = seen.is_quiet or _may_differ.is_timing(seen.path, seen.text)
            if is_tally or is_unread or is_quiet or place in _changed_by_stages:
                _changed_by_stages.add(place)
            else:
                self._lasting[place] = seen

    def _names_used(self) -> set[str]:
        return {name for code in self._codes for name in _code.names_used(code)}

    def lasting_change(self, used: list[Range]) -> str | None:
        """The path of a value that the stage has set up. Pinned memory that its graphs use is left to
        capture's comparison of memory."""
        for place, seen in self._lasting.items():
            if not (seen.pinned and _layout.any_overlap([seen.pinned], used)):
                return seen.path
            _changed_by_stages.add(place)
        return None

    def fingerprint(self, used: list[Range]) -> Fingerprint:
        names, opens_libraries = self._names()
        split = Split()
        walk = _Final(self._methods, names, opens_libraries=opens_libraries, split=split)
        walk.names_used = self._names_used()
        walk.used, walk.omitted, walk.first_counts = used, [], self._first_counts
        table = walk.run(_all_roots(self._roots, self._methods)).table
        paths = {code.co_filename for code in (*self.trace.codes, *self._codes)}
        files = _sources.installed_files(paths)
        return Fingerprint(
            sorted(self._methods),
            None if names is None else sorted(names),
            opens_libraries,
            walk.omitted,
            whole_digest(table),
            _parts(table),
            _variables_read(self.trace),
            {name: one for name, one in files.items() if name not in _saved_files},
            any(path.endswith(_COMPILERS) for path in paths),
            constants=_surroundings.constants_read(self.trace.codes, reached=self._codes),
            inner=(whole_digest(split.inner_table), _parts(split.inner_table)),
        )


class Whole(Walk):
    """Every attribute that can be reached from the roots now, for a series of stages that is still to run."""

    def __init__(self, roots: Roots, skipped: tuple[str, ...]) -> None:
        super().__init__(_methods_of(roots, skipped), None, skipped=skipped)
        self._omitted: list[str] = []
        self.run(_all_roots(roots, self._methods))

    def admits(self, path: str, place: Place, thing: Any, in_library: bool) -> bool:
        if is_incidental := _is_incidental(place, thing):
            self._omitted.append(path)
        return not is_incidental

    def fingerprint(self, trace: _code.Trace, may_differ: Callable[[str], bool]) -> Fingerprint:
        """`trace` has followed the series, and `may_differ` says which variables are not compared."""
        return Fingerprint(
            sorted(self._methods),
            None,
            False,
            self._omitted,
            whole_digest(self.table),
            _parts(self.table),
            {name: text for name, text in _variables_read(trace).items() if not may_differ(name)},
            _sources.installed_files({code.co_filename for code in (*trace.codes, *self.codes)}),
            False,
            self._skipped,
        )


def note_saved(fingerprint: Fingerprint) -> None:
    _saved_files.update(fingerprint.files)
