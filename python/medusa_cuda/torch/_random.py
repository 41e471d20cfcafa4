"""Graphs that draw random numbers.

Under stream capture, a random operator gives its kernel the addresses of a seed and an offset. Each lies in a
*seed block* of eight bytes. Before each replay, PyTorch copies the generator's seed and offset there, and
advances the generator by all that the graph draws. A restored graph does the same.

Up to PyTorch 2.12, a generator has one pair of seed blocks for as long as any graph is registered with it.
Later releases give each graph a pair for each generator that it draws from.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from medusa_cuda.torch import _layout, _paths, _support
from medusa_cuda.torch._layout import Block, Layout
from medusa_cuda.torch._paths import Path, Roots
from medusa_cuda.torch._values import digest

SEED_BYTES = 8
_MOST_TRIES = 20_000  # each takes a block of 512 bytes

# For each graph that was saved or restored, the addresses of its seed blocks.
seed_addresses: "weakref.WeakKeyDictionary[object, list[int]]" = weakref.WeakKeyDictionary()


class Draw(NamedTuple):
    """What one graph takes from one generator."""

    generator: int  # its place in `Saved.generators`
    increment: int  # of the offset, at each replay
    seed_address: int
    offset_address: int


class Saved(NamedTuple):
    generators: list[Path]  # the empty path stands for the device's default generator
    kinship: list[int]  # see `kinship`
    advances: list[int]  # how far the stage itself has moved each one's offset
    draws: list[list[Draw]]  # of each graph
    new_blocks: list[int]  # the addresses of the seed blocks that the stage has allocated
    warm_ups: int | None
    start: str | None  # the digest of the generators at its beginning, if it may leave random numbers behind


def default_generator() -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()]


@contextlib.contextmanager
def undone(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Puts these generators back afterwards."""
    states = [one.get_state() for one in generators]
    try:
        yield
    finally:
        for one, state in zip(generators, states, strict=True):
            one.set_state(state)


def kinship(generators: Sequence[torch.Generator]) -> list[int]:
    """Generators can share one state. Returns, for each, the place of the first that has its state."""
    # Seeding a generator itself would also make cuDNN's recurrent layers draw a new state for dropout.
    states = [one.graphsafe_get_state() for one in generators]
    with undone(states):
        for place in reversed(range(len(states))):
            states[place].manual_seed(place)
        return [one.initial_seed() for one in states]


def start_digest(seeds_and_offsets: Iterable[tuple[int, int]]) -> str:
    return digest(str(list(seeds_and_offsets)))


def number_at(address: int) -> torch.Tensor:
    """Returns a view of a seed block."""
    device = torch.device("cuda", torch.cuda.current_device())
    storage = torch._C._construct_storage_from_data_pointer(address, device, SEED_BYTES)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.int64, device=device).set_(storage, 0, (1,))


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


class Source:
    """Does for one restored graph and one generator what PyTorch's `replay` does before a launch."""

    def __init__(self, state: torch.Generator, draw: Draw, owners: object) -> None:
        self._state, self._increment = state, draw.increment
        self._seed, self._offset = number_at(draw.seed_address), number_at(draw.offset_address)
        self._owners = owners  # of the seed blocks
        self.addresses = draw.seed_address, draw.offset_address

    def prepare_replay(self) -> None:
        offset = self._state.get_offset()
        self._seed.fill_(_signed(self._state.initial_seed()))
        self._offset.fill_(_signed(offset))
        self._state.set_offset(offset + self._increment)


class UnfitError(Exception):
    """The stage cannot restore, and the message says why."""


@contextlib.contextmanager
def _allocating_near(address: int, layout: Layout) -> Iterator[None]:
    """The allocator keeps the segments of each stream apart, so this goes to the stream of that address."""
    stream = next(
        one.stream for one in layout.segments if one.addresses.address <= address < one.addresses.end
    )
    with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
        yield


def _allocate_at(addresses: Sequence[int], layout: Layout) -> dict[int, torch.Tensor]:
    """Returns small tensors by their addresses, among which are the wanted ones.

    The allocator takes no address, so this asks it for blocks until it has given those out, and then for one
    more. While the others live, a wanted block that is freed is the next that the allocator gives out.
    """
    free = [part for one in layout.segments if one.pool == _layout.DEFAULT_POOL for part in one.free]
    taken: dict[int, torch.Tensor] = {}
    for address in addresses:
        if not any(part.address <= address < part.end for part in free):
            raise UnfitError(f"a graph keeps its random seed at {address:#x}, which is not free now")
        with _allocating_near(address, layout), torch.inference_mode(False):
            has_it = False
            while not has_it and len(taken) < _MOST_TRIES:
                has_it = address in taken
                tensor = torch.empty(1, dtype=torch.int64, device="cuda")
                taken[tensor.data_ptr()] = tensor
    return taken


class Restoring:
    """Makes the seed blocks that a skipped stage would have made, before that stage is restored. They are
    freed with this object if the stage runs after all. It raises `UnfitError`."""

    def __init__(self, saved: Saved, roots: Roots, warm_ups: int | None) -> None:
        self._saved = saved
        self._draws = [[Draw(*one) for one in of_graph] for of_graph in saved.draws]
        generators = [self._find(roots, path) for path in saved.generators]
        if kinship(generators) != saved.kinship:
            raise UnfitError("its generators do not share their states as they did at capture")
        if warm_ups != saved.warm_ups:
            raise UnfitError(f"it draws random numbers, and had {saved.warm_ups} warm-ups at capture")
        self._states = [one.graphsafe_get_state() for one in generators]
        self._owners: dict[int, object] = {}  # by the address of a seed block
        before = Layout()
        self._make_blocks(before)
        if [one.address for one in Layout().added_since(before)] != sorted(saved.new_blocks):
            raise UnfitError("its graphs' random seeds are not where they were at capture")

    @staticmethod
    def _find(roots: Roots, path: Path) -> torch.Generator:
        found: Any = _paths.resolve(roots, path) if path else default_generator()
        if type(found) is not torch.Generator or device_of(found) != torch.cuda.current_device():
            raise UnfitError(f"{_paths.describe(path)} is no longer a generator of this GPU")
        return found

    def changed_start(self) -> str | None:
        """Capture may have saved what the warm-ups wrote, which is right only for the same random numbers."""
        now = start_digest((one.initial_seed(), one.get_offset()) for one in self._states)
        if self._saved.start in (None, now):
            return None
        return (
            "its warm-ups draw random numbers and write earlier tensors, and the generator is not as it was "
            "at capture. Give it a fixed seed, or call medusa.scratch if nothing reads what they write"
        )

    def _make_blocks(self, layout: Layout) -> None:
        taken = _allocate_at(sorted(self._saved.new_blocks), layout)
        for draw in (one for of_graph in self._draws for one in of_graph):
            if draw.seed_address in self._owners:
                continue
            addresses = draw.seed_address, draw.offset_address
            pair = [taken.pop(address, None) for address in addresses]
            if not _support.shares_seed_blocks():
                self._owners[draw.seed_address] = pair
                continue
            # The generator must own the pair, since the program may capture more graphs with it.
            del pair
            with _allocating_near(draw.seed_address, layout):
                self._owners[draw.seed_address] = anchor(self._states[draw.generator])

    def skip_draws(self) -> None:
        """Advances the generators as the stage itself would have."""
        offsets = [
            one.get_offset() + advance
            for one, advance in zip(self._states, self._saved.advances, strict=True)
        ]
        for state, offset in zip(self._states, offsets, strict=True):
            state.set_offset(offset)

    def sources(self, graph: int) -> list[Source]:
        draws = self._draws[graph]
        return [Source(self._states[one.generator], one, self._owners[one.seed_address]) for one in draws]


def device_of(generator: torch.Generator) -> int | None:
    """Returns the number of its GPU. One that was made for plain "cuda" serves the current device."""
    if generator.device.type != "cuda":
        return None
    return int(torch.cuda.current_device() if generator.device.index is None else generator.device.index)


def anchor(generator: torch.Generator) -> object:
    """Returns a graph that is never captured. While it lives, the generator keeps one pair of seed blocks."""
    with torch.inference_mode(False):
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(generator)
    return graph


def live_blocks(layout: Layout) -> list[Block]:
    """Returns the seed blocks of saved and restored graphs."""
    addresses = {address for of_graph in list(seed_addresses.values()) for address in of_graph}
    return [
        layout.blocks[address] for address in sorted(addresses) if layout.sizes.get(address) == SEED_BYTES
    ]
