"""Finds out, in a recording start, what a stage and its graphs do with PyTorch's generators."""

from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

import torch

from medusa_cuda import _driver
from medusa_cuda.api import Range
from medusa_cuda.torch import _lazy_state, _paths, _random, _support
from medusa_cuda.torch._graphs import CapturedGraph
from medusa_cuda.torch._layout import Block, Layout
from medusa_cuda.torch._paths import Inventory
from medusa_cuda.torch._random import Draw
from medusa_cuda.torch._results import UnsaveableError

_SEEDING = torch.cuda.random.__file__
_MARK = 0x6D65_6475_7361 << 12  # seeds and offsets from here up are in no other block


def could_be_seed(block: Block, inventory: Inventory) -> bool:
    is_ordinary = block.size == _random.SEED_BYTES and not block.in_graph_pool
    return is_ordinary and inventory.name_at((block.address, block.span)) is None


class Generators:
    """Those that a stage can reach, as they were at its beginning."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        device, default = torch.cuda.current_device(), _random.default_generator()
        reached = list(inventory.generators)  # a path to the default one may lead to another in a later start
        # Only the current device's generators can serve the stage's graphs.
        local = [((), default), *((path, one) for path, one in reached if _random.device_of(one) == device)]
        self._paths, self._local = [path for path, _ in local], [one for _, one in local]
        self._states = [one.graphsafe_get_state() for one in self._local]
        self._seeds = [one.initial_seed() for one in self._states]
        self._offsets = [one.get_offset() for one in self._states]
        others = [("the CPU's generator", torch.default_generator)]
        others += ((f"the generator of {one.device}", one) for one in torch.cuda.default_generators)
        others += ((f"generator {_paths.describe(path)}", one) for path, one in reached)
        self._others = [(name, one, one.get_state()) for name, one in others if one not in self._local]

    def _name(self, place: int) -> str:
        return f"generator {_paths.describe(self._paths[place])}" if place else "the GPU's generator"

    def advances(self) -> list[int]:
        """Returns how far the stage has moved each offset. The first is that of the GPU's generator."""
        return [one.get_offset() - offset for one, offset in zip(self._states, self._offsets, strict=True)]

    def check(self, ran: Iterable[CodeType]) -> None:
        """Refuses what a restore cannot do to a generator. `ran` is the code that the stage has run."""
        # A generator does not show that it was given the seed that it had already.
        if any(code.co_name.startswith("manual_seed") and code.co_filename == _SEEDING for code in ran):
            raise UnsaveableError(f"it seeds {self._name(0)}")
        kin, count = _random.kinship([*self._states, *self._local]), len(self._local)
        for place, advance in enumerate(self.advances()):
            if self._states[place].initial_seed() != self._seeds[place] or advance < 0:
                raise UnsaveableError(f"it seeds {self._name(place)}")
            if kin[place] != kin[count + place]:
                raise UnsaveableError(f"it gives {self._name(place)} another state")
        for name, one, state in self._others:
            if not torch.equal(one.get_state(), state):
                raise UnsaveableError(f"it draws random numbers from {name}")

    def describe(
        self,
        graphs: Sequence[CapturedGraph],
        layouts: tuple[Layout, Layout],
        used: list[Range],
        *,
        warm_ups: int | None,
        has_written: bool,
        may_have_written: bool,
    ) -> _random.Saved | None:
        """Returns None if no graph draws, and no number that the stage drew is known to be in a tensor.

        `layouts` are from before and after the stage, and `used` is what its graphs point at. The last two
        arguments say whether it has written earlier tensors but for scratch, and whether it could have.
        """
        before, after = layouts
        blocks = [one for one in after.blocks_used(used) if could_be_seed(one, self._inventory)]
        new = {one.address for one in blocks if before.blocks.get(one.address) != one}
        kin = _random.kinship(self._states)
        may_draw = len(blocks) > 1 and self._may_draw(graphs, blocks, new)
        draws = [self._rehearse(graph, sorted(set(kin)), blocks) if may_draw else [] for graph in graphs]
        drawn = {one.generator for of_graph in draws for one in of_graph}
        advances = self.advances()
        for place, advance in enumerate(advances):
            if advance and kin[place] not in (0, *drawn):
                raise UnsaveableError(f"it draws random numbers from {self._name(place)}, and no graph does")
        if not drawn and not (has_written and any(advances)):
            return None
        new &= {address for of_graph in draws for one in of_graph for address in one[2:]}
        for address in new:
            if not any(0 <= address - one.addresses.address < one.addresses.size for one in before.segments):
                raise UnsaveableError("PyTorch has put its graph's random seed into a new segment of memory")
        places = [place for place in range(len(kin)) if kin[place] in (0, *drawn)]
        start = _random.start_digest((self._seeds[one], self._offsets[one]) for one in places)
        return _random.Saved(
            [_paths.without_secrets(self._paths[place]) for place in places],
            [places.index(kin[place]) for place in places],
            [advances[place] for place in places],
            [[one._replace(generator=places.index(one.generator)) for one in of_graph] for of_graph in draws],
            sorted(new),
            warm_ups,
            start if (has_written or may_have_written) and any(advances) else None,
        )

    @staticmethod
    def _may_draw(graphs: Sequence[CapturedGraph], blocks: list[Block], new: set[int]) -> bool:
        if new or not _support.shares_seed_blocks():
            return bool(new)
        # The default generator's blocks are unknown if the program has captured a graph before any stage.
        return any(graph.medusa_generators for graph in graphs) or set(_lazy_state.seed_blocks()) <= set(
            blocks
        )

    def _rehearse(self, graph: CapturedGraph, places: list[int], blocks: list[Block]) -> list[Draw]:
        """PyTorch does not tell what a graph draws. So this replays the graph with its nodes disabled, from
        seeds and offsets that it can recognise, and looks at the generators and the blocks afterwards."""
        known = len(self._states)
        if any(kin >= known for kin in _random.kinship([*self._states, *graph.medusa_generators])):
            raise UnsaveableError("its graph has a generator that the stage could not reach when it began")
        if not hasattr(graph, "raw_cuda_graph_exec"):
            raise UnsaveableError("its graph may draw random numbers, which needs a newer PyTorch to restore")
        marks = {place: _MARK + 8 * place for place in places}
        views = {one.address: _random.number_at(one.address) for one in blocks}
        with _random.undone(self._states):
            for place, mark in marks.items():
                self._states[place].manual_seed(mark).set_offset(mark + 4)
            earlier = {address: view.item() for address, view in views.items()}
            _replay_without_nodes(graph)
            increments = {place: self._states[place].get_offset() - mark - 4 for place, mark in marks.items()}
        found = {address: view.item() for address, view in views.items()}
        filled = {number: address for address, number in found.items() if number != earlier[address]}
        for address in filled.values():  # the next graph may share these blocks
            views[address].fill_(0)
        if any(number - _MARK not in range(8 * known) for number in filled):
            raise UnsaveableError("its graph has a generator that the stage could not reach when it began")
        draws = []
        for place, mark in marks.items():
            if increments[place] and not {mark, mark + 4} <= filled.keys():
                raise UnsaveableError(f"its graph draws from {self._name(place)}, whose seed cannot be found")
            if increments[place]:
                draws.append(Draw(place, increments[place], filled[mark], filled[mark + 4]))
        return draws


def _replay_without_nodes(graph: Any) -> None:
    try:
        if not _driver.disable_nodes(graph.raw_cuda_graph(), graph.raw_cuda_graph_exec()):
            raise UnsaveableError("its graph may draw random numbers, and has nodes that cannot be disabled")
        graph.replay()
        torch.cuda.synchronize()
    finally:
        graph.instantiate()  # PyTorch destroys the executable graph, and makes a new one
