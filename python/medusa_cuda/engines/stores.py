"""A stage that also restores what its forward pass stores in Python's objects.

A store sets an attribute, an item or a global variable, or adds to a dictionary or a list. Under capture, the
stores are taken back out at the end of the pass, and become part of the stage's result. They are then made
again from that result, in the recording start as in a restored one. So a value can be all that a result can.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import host_state
from medusa_cuda.engines.host_state import ITSELF, Other, State
from medusa_cuda.torch import _layout, _paths, _series
from medusa_cuda.torch._paths import MISSING, Path

T = TypeVar("T")

_MARK = "medusa_cuda: a result with stores"
_LEAST_ADDRESS = 1 << 32  # a larger number may be a pointer to memory that only this process has

_UNSET = (None, False, 0, -1, MISSING)  # what a flag or a handle holds before something is set up

_changed_before: set[Path] = set()  # by an earlier stage of this recording start
_after_last_pass = State()  # in a recording start, as the last stage's pass left it
_last_counts: list[Any] = []  # the stores of numbers and texts, if the last stage was a warm-up
_last_lists: list[list[object]] = []  # for each item that the last warm-up appended, the list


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
    # A container's own methods have already done what they do, too.
    base: Any = next((one for one in (collections.OrderedDict, dict, list) if isinstance(holder, one)), None)
    if how in ("member", "slot", "cell"):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)
    elif value is MISSING:
        base.__delitem__(holder, key)
    elif how == "append":
        base.append(holder, value)
    else:
        base.__setitem__(holder, key, value)


def _is_under(path: Path, others: Mapping[Path, object]) -> bool:
    return any(path[:length] in others for length in range(1, len(path) + 1))


def _additions(before: State, path: Path, holder: Any) -> Iterator[_Store]:
    """Yields what a dictionary or a list has gained at its end."""
    length = before.get((path, ITSELF), {}).get("length", 0)
    if isinstance(holder, dict):
        yield from (_Store(path, "key", key, MISSING) for key in itertools.islice(holder, length, None))
    elif isinstance(holder, list):
        yield from (_Store(path, "append", index, MISSING) for index in range(length, len(holder)))


def _is_replaced(before: State, after: State, path: Path) -> bool:
    (how, key), holder = path[-1], path[:-1]
    was, now = (
        one.members.get((holder, how), {}).get(key, one.identities.get(path)) for one in (before, after)
    )
    return was != now


def _find(
    roots: Mapping[str, object], before: State, after: State, changes: list[Path]
) -> dict[Path, _Store]:
    """Returns the stores that may explain the changes, by the paths of their values."""
    found: dict[Path, _Store] = {}
    for changed in changes:
        if _is_under(changed, found):
            continue
        # A change inside a new object is that object's store.
        prefixes = (changed[:length] for length in range(2, len(changed) + 1))
        path = next((one for one in prefixes if _is_replaced(before, after, one)), None)
        if path is None and changed in after.identities:  # the object itself has changed
            holder: Any = _paths.resolve(roots, changed)
            for one in _additions(before, changed, holder):
                step: tuple[str, object] = ("index" if one.how == "append" else one.how, one.key)
                if not _paths.is_plain_key(one.key):
                    step = "place", list(holder).index(one.key)
                found[(*changed, step)] = one
            continue
        path = path or changed
        (how, key), holder = path[-1], _paths.resolve(roots, path[:-1])
        if not isinstance(holder, tuple) and key in after.get((path[:-1], how), ()):
            earlier = before.get((path[:-1], how), {}).get(key, MISSING)
            found[path] = _Store(path[:-1], how, key, None if isinstance(earlier, Other) else earlier)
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


def _taken_out(roots: Mapping[str, object], before: State, stores: list[Any], *, is_warm_up: bool) -> None:
    """Undoes the stores since `before`, and adds each to `stores`. Other changes make the stage run."""
    global _after_last_pass
    after = host_state.take(roots, like=before)
    previous, _after_last_pass = _after_last_pass, after
    if not (changes := host_state.changes(before, after)):
        return
    found = _find(roots, before, after, changes)
    made: dict[Path, Any] = {
        path: (*_anchored(roots, one.path), one.how, one.key, _value(roots, one))
        for path, one in found.items()
    }
    for path, one in reversed(found.items()):
        _put(_paths.resolve(*made[path][:2]), one.how, one.key, one.earlier)
        stores.insert(0, made[path])
    replaced = {path: one for path, one in found.items() if one.earlier is None}
    left = host_state.changes(before, host_state.take(roots, like=before))
    faults = [path for path in left if not _is_under(path, replaced)]
    places = {path: one.path if one.how == "append" else path for path, one in found.items()}
    for path, one in found.items():
        value = made[path][-1]
        sets_up = is_warm_up or (_sets_flag(one, value) and not _was_cleared(one, value, previous, after))
        is_set_up = sets_up and places[path] not in _changed_before
        if is_set_up or _has_host_pointer(value):
            faults.append(path)
    _changed_before.update(places.values())
    if faults:
        api.always_run(f"its forward pass changes {_paths.describe(faults[0])}")


def _value(roots: Mapping[str, object], store: _Store) -> object:
    holder = _paths.resolve(roots, store.path)
    how = "index" if store.how == "append" else store.how
    return getattr(holder, store.key) if how == "slot" else _paths.take(holder, (how, store.key))


def _sets_flag(store: _Store, value: object) -> bool:
    is_variable = store.how in ("attribute", "member", "slot", "cell")
    return is_variable and type(value) in (bool, int) and store.earlier in _UNSET


def _was_cleared(store: _Store, value: object, previous: State, after: State) -> bool:
    """`previous` is the state after the last stage's pass. A variable that had this value then, and that the
    engine has cleared since, is an argument of each pass. It is no sign of setting something up, unless it
    belongs to a new object that has taken the earlier one's place."""
    had_value = bool(previous.get((store.path, store.how), {}).get(store.key, MISSING) == value)
    return had_value and previous.identities.get(store.path) == after.identities.get(store.path)


def _has_host_pointer(value: object, depth: int = 4) -> bool:
    if isinstance(value, (dict, list, tuple)) and depth:
        items = value.values() if isinstance(value, dict) else value
        return any(_has_host_pointer(one, depth - 1) for one in items)
    if type(value) is not int or value < _LEAST_ADDRESS:
        return False
    return not any(one.addresses.address <= value <= one.addresses.end for one in _layout.Layout().segments)


def stage(
    name: str, work: Callable[[], T], roots: Mapping[str, object], *, is_warm_up: bool = False, **options: Any
) -> T:
    """Like `medusa_cuda.torch.stage`, for a pass that may change what `roots` lead to, or a global variable.

    The stage always runs if the pass changes those in another way than by stores. It also does if it is the
    first to set a flag, or is a warm-up and the first to store in a place. Such a store often goes with
    setting up a library, which no store can repeat.
    """
    if _series.chosen is None:  # the archive is of a release that saved no stores
        return medusa.stage(name, work, **options)

    # A pass may replace a tensor that the pass before it left. No stage may free one, so that waits until the
    # stage has ended, when a restored stage's store frees it too. After a miss, addresses no longer matter.
    earlier_tensors: list[object] = []
    holds_tensors = not is_warm_up and api.get_outcome() != api.Outcome.MISS

    def with_stores() -> Any:
        before = None
        stores: list[Any] = []
        with host_state.examined():
            if holds_tensors:
                earlier_tensors.extend(one for _, one in _paths.walk(roots) if _paths.is_tensor(one))
            if api.get_mode() == api.Mode.RECORD:
                before = host_state.take(roots)
        result = work()
        if before is not None:
            with host_state.examined():
                _taken_out(roots, before, stores, is_warm_up=is_warm_up)
        return (_MARK, result, stores) if stores else result

    result, stores = medusa.stage(name, with_stores, **options), []
    earlier_tensors.clear()
    if type(result) is tuple and result and type(result[0]) is str and result[0] == _MARK:
        _, result, stores = result
        _make(stores)
    stores = stores if is_warm_up else []  # keeping their holders alive could move later tensors
    _last_counts[:] = (one for one in stores if one[2] != "append" and type(one[-1]) in _paths.SCALARS)
    _last_lists[:] = (cast(Any, _paths.resolve(*one[:2])) for one in stores if one[2] == "append")
    return result  # type: ignore[no-any-return]


def repeat(warm_up: Callable[[], object]) -> None:
    """Runs the last stage's warm-up, which was restored, and lets no counter or list advance twice."""
    while _last_lists:
        del _last_lists.pop()[-1:]
    warm_up()
    _make(_last_counts)
