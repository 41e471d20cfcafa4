"""The tensors that a stage uses, with the paths to them, in groups that many stages have in common."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from medusa_cuda.torch import _bulk, _paths
from medusa_cuda.torch._paths import Path, Roots, View

_LEAST_TENSORS = 32  # in a group of its own
_FACTS: tuple[Callable[[Any], object], ...] = (
    *map(operator.methodcaller, ("data_ptr", "stride")),
    *map(operator.attrgetter, ("shape", "dtype")),
)
# For each of the commonest kinds of step, a function that takes such steps from many objects.
_TAKERS: dict[str, Callable[[Sequence[Any], list[Any]], Iterable[object]]] = {
    "attribute": lambda things, keys: map(dict.get, _bulk.attribute_tables(things), keys),
    "key": lambda things, keys: map(dict.get, things, keys),
}


def _take_each(how: str, things: Sequence[Any], keys: list[Any]) -> Iterable[object]:
    return [_paths.take(thing, (how, key)) for thing, key in zip(things, keys, strict=True)]


class _Route:
    """Follows many paths at once, taking all steps of one depth and kind together."""

    def __init__(self, shortened: Iterable[tuple[int, Path]]) -> None:
        # Objects are numbered as the paths come to them, and `roots` is number 0.
        batches: dict[tuple[int, str], list[tuple[int, int, Any]]] = collections.defaultdict(list)
        ends, trail, count = [], [0], 1
        for shared, rest in shortened:
            del trail[shared + 1 :]
            for how, key in rest:
                batches[len(trail), how].append((count, trail[-1], key))
                trail.append(count)
                count += 1
            ends.append(trail[-1])
        places = {0: 0}  # by number, in the list that `follow` makes
        self._batches = []
        for (_, how), steps in sorted(batches.items()):
            numbers, holders, keys = zip(*steps, strict=True)
            take = _TAKERS.get(how) or functools.partial(_take_each, how)
            self._batches.append((take, _bulk.picker([places[one] for one in holders]), list(keys)))
            places.update(zip(numbers, range(len(places), len(places) + len(numbers)), strict=True))
        self._ends = _bulk.picker([places[one] for one in ends])

    def follow(self, roots: Roots) -> Sequence[Any]:
        """It may raise AttributeError or TypeError if a path leads nowhere."""
        things: list[object] = [roots]
        for take, pick, keys in self._batches:
            things += take(pick(things), keys)
        return self._ends(things)


class Group:
    """`paths` are shortened. `tensors` has the view at each of them, and the address of its block.
    `blocks` has the address and the size of those blocks."""

    def __init__(
        self, paths: list[tuple[int, Path]], tensors: list[tuple[View, int]], blocks: list[tuple[int, int]]
    ) -> None:
        self.paths, self.tensors, self.blocks = paths, tensors, blocks
        self.addresses = {address for address, _ in blocks}
        self._is_new = True

    @functools.cached_property
    def _quick_check(self) -> tuple[_Route, list[list[Any]], set[tuple[int, int]]]:
        addresses, shapes, strides, dtypes = map(list, zip(*(view for view, _ in self.tensors), strict=True))
        facts = [addresses, strides, shapes, [getattr(torch, name) for name in dtypes]]
        return _Route(self.paths), facts, set(self.blocks)

    def is_surely_in_place(self, roots: Roots, sizes: dict[int, int]) -> bool:
        """Returns true only if all its tensors and blocks are as they were. `sizes` has the live blocks.

        Preparing this check costs more than a plain one, so a group that has come only once gets false.
        """
        is_new, self._is_new = self._is_new, False
        if is_new:
            return False
        route, facts, blocks = self._quick_check
        try:
            tensors = route.follow(roots)
            if not all(issubclass(kind, torch.Tensor) for kind in set(map(type, tensors))):
                return False
            with torch._C.DisableTorchFunction():
                return [list(map(fact, tensors)) for fact in _FACTS] == facts and blocks <= sizes.items()
        except (AttributeError, TypeError, RuntimeError):
            return False


def grouped(used: list[tuple[Path, View, int]], sizes: dict[int, int]) -> Iterator[Group]:
    """Takes each tensor's path, view and block. It keeps a model's tensors apart from a stage's inputs."""
    counts = collections.Counter(path[:2] for path, _, _ in used)
    groups: dict[object, list[tuple[Path, View, int]]] = collections.defaultdict(list)
    for one in used:
        path = one[0]
        groups[path[:2] if counts[path[:2]] >= _LEAST_TENSORS else len(path) == 1].append(one)
    for members in groups.values():
        yield Group(
            _paths.shorten(path for path, _, _ in members),
            [(view, block) for _, view, block in members],
            sorted({(block, sizes[block]) for _, _, block in members if block}),
        )
