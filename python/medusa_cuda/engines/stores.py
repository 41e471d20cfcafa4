"""A stage that also restores what its forward pass stores in Python's objects.

A store sets an attribute, an item or a global variable, or adds to a dictionary or a list. Under capture, the
stores are taken back out at the end of the pass, and become part of the stage's result. They are then made
again from that result, in the recording start as in a restored one. So a value can be all that a result can.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import host_state
from medusa_cuda.engines.host_state import ITSELF, State
from medusa_cuda.torch import _clock, _paths, _series
from medusa_cuda.torch._paths import MISSING, Path

T = TypeVar("T")

_MARK = "medusa_cuda: a result with stores"
_LEAST_ADDRESS = 1 << 32  # a larger number may be a pointer to memory that only this process has

_changed_before: set[Path] = set()  # by an earlier stage of this recording start
_last_counts: list[Any] = []  # the last stage's stores of numbers and texts


class _Store(NamedTuple):
    path: Path  # of the holder
    how: str
    key: Any
    earlier: object  # the value that it replaced if that was a number or a text, MISSING, or else None


def _put(holder: Any, how: str, key: Any, value: object) -> None:
    """MISSING removes the member."""
    if how == "attribute":  # a class's own __setattr__ has already done what it does
        holder = _paths.attributes(holder)
    elif how == "cell":
        holder, key = _paths.take(holder, ("closure", key)), "cell_contents"
    if how in ("member", "slot", "cell"):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)
    elif value is MISSING:
        del holder[key]
    elif how == "index" and key == len(holder):
        holder.append(value)
    else:
        holder[key] = value


def _is_under(path: Path, others: Mapping[Path, object]) -> bool:
    return any(path[:length] in others for length in range(1, len(path) + 1))


def _additions(before: State, path: Path, holder: Any) -> Iterator[_Store]:
    """Yields what a dictionary or a list has gained at its end."""
    length = before.get((path, ITSELF), {}).get("length", 0)
    if isinstance(holder, dict):
        yield from (_Store(path, "key", key, MISSING) for key in itertools.islice(holder, length, None))
    elif isinstance(holder, list):
        yield from (_Store(path, "index", index, MISSING) for index in range(length, len(holder)))


def _find(roots: Mapping[str, object], before: State, after: State) -> dict[Path, _Store]:
    """Returns the stores that may explain the changes, by the paths of their values."""
    found: dict[Path, _Store] = {}
    for changed in host_state.changes(before, after):
        if _is_under(changed, found):
            continue
        # A change inside a new object is that object's store.
        prefixes = (changed[:length] for length in range(2, len(changed) + 1))
        path = next(
            (one for one in prefixes if before.identities.get(one) != after.identities.get(one)), None
        )
        if path is None and changed in after.identities:  # the object itself has changed
            holder: Any = _paths.resolve(roots, changed)
            for one in _additions(before, changed, holder):
                is_plain = _paths.is_plain_key(one.key)
                step = (one.how, one.key) if is_plain else ("place", list(holder).index(one.key))
                found[(*changed, step)] = one
            continue
        path = path or changed
        (how, key), holder = path[-1], _paths.resolve(roots, path[:-1])
        if (path[:-1], how) in after and not isinstance(holder, tuple) and key in after[path[:-1], how]:
            earlier = before.get((path[:-1], how), {}).get(key, MISSING)
            found[path] = _Store(path[:-1], how, key, None if isinstance(earlier, type) else earlier)
    return found


def _anchored(roots: Mapping[str, object], path: Path) -> tuple[object, Path]:
    """Returns an object that a result can refer to, and the steps from it to the end of `path`."""
    return (
        (_paths.resolve(roots, path[:1]), path[1:])
        if path[0][0] == "module"
        else (_paths.resolve(roots, path), ())
    )


def _make(stores: list[Any]) -> None:
    for anchor, steps, how, key, value in stores:
        _put(_paths.resolve(anchor, steps), how, key, value)


def _taken_out(roots: Mapping[str, object], before: State, *, is_warm_up: bool) -> list[Any]:
    """Undoes the stores since `before`, and returns them. If that is not all, the stage always runs."""
    after = host_state.take(roots, like=before)
    if before == after:
        return []
    found = _find(roots, before, after)
    stores = [(*_anchored(roots, one.path), one.how, one.key, _value(roots, one)) for one in found.values()]
    for one, (anchor, steps, *_) in reversed(list(zip(found.values(), stores, strict=True))):
        _put(_paths.resolve(anchor, steps), one.how, one.key, one.earlier)
    replaced = {path: one for path, one in found.items() if one.earlier is None}
    left = host_state.changes(before, host_state.take(roots, like=before))
    faults = [path for path in left if not _is_under(path, replaced)]
    faults += (path for path, (*_, value) in zip(found, stores, strict=True) if _may_be_pointer(value))
    places = {one.path if one.how == "index" else path: path for path, one in found.items()}
    if is_warm_up:
        faults += (path for place, path in places.items() if place not in _changed_before)
    _changed_before.update(places)
    if faults:
        api.always_run(f"its forward pass changes {_paths.describe(faults[0])}")
    return stores


def _value(roots: Mapping[str, object], store: _Store) -> object:
    holder = _paths.resolve(roots, store.path)
    return getattr(holder, store.key) if store.how == "slot" else _paths.take(holder, (store.how, store.key))


def _may_be_pointer(value: object) -> bool:
    return type(value) is int and value >= _LEAST_ADDRESS


def stage(
    name: str, work: Callable[[], T], roots: Mapping[str, object], *, is_warm_up: bool = False, **options: Any
) -> T:
    """Like `medusa_cuda.torch.stage`, for a pass that may change what `roots` lead to, or a global variable.

    The stage always runs if the pass changes those in another way than by stores. A warm-up also does if it
    is the first to store in a place: that often goes with setting up a library, which no store can repeat.
    """
    if _series.chosen is None:  # the archive is of a release that saved no stores
        return medusa.stage(name, work, **options)

    # A pass may replace a tensor that the pass before it left. No stage may free one, so that waits until the
    # stage has ended, when a restored stage's store frees it too. After a miss, addresses no longer matter.
    earlier_tensors: list[object] = []
    holds_tensors = not is_warm_up and api.get_outcome() != api.Outcome.MISS

    def with_stores() -> Any:
        if holds_tensors:
            with _clock.examining():
                earlier_tensors.extend(one for _, one in _paths.walk(roots) if _paths.is_tensor(one))
        if api.get_mode() != api.Mode.RECORD:
            return work()
        before = host_state.take(roots)
        result = work()
        with _clock.examining():
            stores = _taken_out(roots, before, is_warm_up=is_warm_up)
        return (_MARK, result, stores) if stores else result

    result, stores = medusa.stage(name, with_stores, **options), []
    earlier_tensors.clear()
    if type(result) is tuple and result and type(result[0]) is str and result[0] == _MARK:
        _, result, stores = result
        _make(stores)
    _last_counts[:] = (one for one in stores if type(one[-1]) in _paths.SCALARS)
    return result  # type: ignore[no-any-return]


def repeat(warm_up: Callable[[], object]) -> None:
    """Runs the pass of the last stage, which was restored, and does not let its counters advance twice."""
    warm_up()
    _make(_last_counts)
