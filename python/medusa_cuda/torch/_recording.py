"""Saves a stage that has run under `medusa capture`, unless something has escaped from it."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from medusa_cuda import api
from medusa_cuda.api import Range
from medusa_cuda.torch import (
    _conditions,
    _config,
    _draws,
    _fingerprint,
    _layout,
    _listed,
    _paths,
    _random,
    _record,
    _results,
    _scratch,
    _series,
    _sharing,
    _tracking,
)
from medusa_cuda.torch._layout import Block, Layout
from medusa_cuda.torch._paths import Inventory, Roots
from medusa_cuda.torch._pools import Pool
from medusa_cuda.torch._results import UnsaveableError

# Memory of stages that always run, and that will be elsewhere at a restore.
_unrepeatable: list[tuple[Range, str]] = []


def _users(storage: Any) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def _kept_outputs(result: _results.Saved, writer: _results.Writer) -> list[Block]:
    unused = torch.UntypedStorage(0)
    pairs = zip(result.storages, writer.storages, strict=True)
    return [
        Block(one.address, one.size, one.span)
        for one, held in pairs
        if one.span and _users(held) > _users(unused)
    ]


class Recording:
    def __init__(
        self, roots: Roots, before: Layout, watch: _fingerprint.Watch | None, warm_ups: int | None
    ) -> None:
        """`warm_ups` is how often the warm-up runs what the stage captures, if that is known."""
        self._warm_ups = warm_ups
        self._roots = roots
        self._watch = watch
        self._before = before
        numbers: list[tuple[_paths.Path, str]] = []

        def note_numbers(path: _paths.Path, thing: object) -> None:
            numbers.extend(_listed.numbers_of(roots, path, thing))

        self._inventory = Inventory(roots, note_numbers if _listed.is_chosen else None)
        self._numbers = numbers
        self._switches = _conditions.switches()
        self._generators = _draws.Generators(self._inventory)
        self._writes_at_begin = self._writes_after_warm_up = self._count_writes()
        self._put: tuple[_record.Record, _record.Encoded] | None = None

    def _count_writes(self) -> list[int]:
        tensors = (one.tensor() for one in self._inventory.tensors)
        return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]

    def _has_written(self) -> bool:
        """Whether PyTorch's operators have written an earlier tensor that is not scratch."""
        counts = zip(self._inventory.tensors, self._writes_at_begin, self._count_writes(), strict=True)
        written = (one.tensor() for one, first, last in counts if first != last)
        return any(one is not None and not _scratch.is_scratch(one) for one in written)

    def _may_have_written(self) -> bool:
        """PyTorch does not count the writes to an inference tensor."""
        tensors = (one.tensor() for one in self._inventory.tensors)
        unseen = (one for one in tensors if one is not None and one.is_inference())
        return any(not isinstance(one, torch.nn.Parameter) and not _scratch.is_scratch(one) for one in unseen)

    def note_warmed_up(self) -> None:
        self._writes_after_warm_up = self._count_writes()

    def check_writes(self) -> None:
        """A write that the graph repeats at each replay is the program's to reset. One that only the first
        call makes fills something in for good. A stage that captures nothing has no count of warm-ups."""
        at_end, warm_ups = self._count_writes(), self._warm_ups
        warmed_up = at_end if warm_ups is None else self._writes_after_warm_up
        for one, first, second, last in zip(
            self._inventory.tensors, self._writes_at_begin, warmed_up, at_end, strict=True
        ):
            tensor = one.tensor()
            if (
                tensor is not None
                and second - first > (warm_ups or 0) * (last - second)
                and not _scratch.is_scratch(tensor)
            ):
                raise UnsaveableError(
                    f"state escapes from it: it writes {_paths.describe(one.path)}, and no graph repeats "
                    "that. Write it before the stage, or call medusa.scratch if nothing reads it"
                )

    def save(self, holder: list[Any], pools: list[Pool], key_of: Callable[[int], str], key: str) -> None:
        """`holder` has the only reference to the result, which may be replaced by its restored form."""
        if (reason := _config.uncovered()) is not None:
            raise UnsaveableError(reason)
        _layout.release_cache(collect=True)
        after = Layout()
        added = [block for block in after.added_since(self._before) if not block.in_graph_pool]
        # Those of a seed's size are checked once it is known what the graphs draw.
        self._check_for_escapes([block for block in added if block.size != _random.SEED_BYTES])
        self._check_earlier_tensors(after)
        self._generators.check(self._watch.trace.codes if self._watch else ())
        self._check_switches()

        writer = _results.Writer(self._inventory, self._before, after)
        result = writer.write(holder[0])
        # Plain data may be copied. A function, or a plugin's store, must act on the program's own objects.
        is_exclusive = writer.has_closures or _series.chosen is not None
        if is_exclusive and (kind := _sharing.shared_type(holder, writer.copied)) is not None:
            raise UnsaveableError(
                f"its result refers to a {kind} that the program also keeps, where no path leads to it. "
                "Give its owner to medusa.track"
            )
        generations = {tuple(pool.generation) for pool in pools}
        for number, graph in enumerate(writer.graphs):
            graph.save(key_of(number))
        _scratch.mark(after)
        used = api.memory_used()
        random = self._generators.describe(
            writer.graphs,
            (self._before, after),
            used,
            warm_ups=self._warm_ups,
            has_written=self._has_written(),
            may_have_written=self._may_have_written(),
        )
        seed_blocks = random.new_blocks if random else []
        self._check_for_escapes([block for block in added if block.address not in seed_blocks])
        used = sorted(
            [*used, *(Range(one.address, 1) for one in result.storages if one.size and not one.span)]
        )
        for addresses, stage in _unrepeatable:
            if _layout.any_overlap([addresses], used):
                raise UnsaveableError(
                    f'it uses memory of stage "{stage}", which will be elsewhere in a restore'
                )

        self._replace_result(holder, result, writer)
        _layout.release_cache(collect=False)
        after = Layout()
        owned = {one.address for one in result.storages if one.span} | set(seed_blocks)
        if any(one.address not in owned for one in after.added_since(self._before)):
            _layout.release_cache(collect=True)
            after = Layout()
        self._check_for_escapes([one for one in after.added_since(self._before) if one.address not in owned])
        segments = [one for one in after.segments if one.pool in generations]
        allocated = api.memory_allocated()
        self._check_allocations(allocated, sorted(one.addresses for one in segments))

        fingerprint = None
        if self._watch is not None:
            if (path := self._watch.lasting_change(used)) is not None:
                raise UnsaveableError(
                    f"state escapes from it: it sets {path} on the host, which a skipped stage would not. "
                    "Do that before the stage, or call medusa.may_differ if no result depends on it"
                )
            fingerprint = self._watch.fingerprint(used)
        # A value often starts from a measurement, which no two starts share.
        numbers = self._numbers if writer.graphs else []
        condition = _conditions.record(
            self._switches, self._before, self._inventory, self._roots, used, numbers
        )
        record = _record.Record(
            condition,
            result,
            [one.address for one in allocated],
            any(one.is_expandable for one in segments),
            0 if random else self._generators.advances()[0],
            fingerprint,
            _tracking.names_outside(self._before, used),
            random,
            may_have_random_graphs=True,
        )
        for graph, draws in zip(writer.graphs, random.draws if random else (), strict=False):
            _random.seed_addresses[graph] = [address for one in draws for address in one[2:]]
        encoded = _record.Encoded(record)
        api.put_condition(key, encoded.data)
        self._put = record, encoded

    def note_saved(self) -> bool:
        """Lets later stages leave out what this one's record has. Returns false if it has put none."""
        if self._put is None:
            return False
        record, encoded = self._put
        encoded.note_saved()
        _conditions.note_saved(record.condition)
        if record.fingerprint is not None:
            _fingerprint.note_saved(record.fingerprint)
        return True

    def note_unrepeatable(self, stage: str) -> None:
        after = Layout()
        earlier = {one.addresses for one in self._before.segments}
        ranges = [one.addresses for one in after.segments if one.addresses not in earlier]
        ranges += (Range(one.address, one.span) for one in after.added_since(self._before))
        _unrepeatable.extend((one, stage) for one in ranges)

    def _check_for_escapes(self, blocks: list[Block]) -> None:
        if not blocks:
            return
        now = Inventory(self._roots)
        named = ((now.name_at((one.address, one.span)), one) for one in blocks)
        name, block = next((pair for pair in named if pair[0]), (None, blocks[0]))
        if name is None:
            self._check_for_known_keepers(blocks, now)
        more = f" and {len(blocks) - 1} more" if len(blocks) > 1 else ""
        raise UnsaveableError(
            f"state escapes from it: {name or 'a tensor'} ({block.size} bytes){more}, which it "
            "creates and the program keeps. Create that before the stage"
        )

    @staticmethod
    def _check_for_known_keepers(blocks: list[Block], now: Inventory) -> None:
        for one in now.tensors:
            if (tensor := one.tensor()) is not None and tensor.grad_fn is not None and tensor._version:
                raise UnsaveableError(
                    f"state escapes from it: autograd keeps its activations for {_paths.describe(one.path)}. "
                    "Run it under torch.no_grad()"
                )

    def _check_switches(self) -> None:
        for name, now in _conditions.switches().items():
            if now != self._switches[name]:
                raise UnsaveableError(f"it changes {name} from {self._switches[name]} to {now}")

    def _check_earlier_tensors(self, after: Layout) -> None:
        for block in self._before.added_since(after):
            name = self._inventory.name_at((block.address, block.span))
            raise UnsaveableError(f"it frees {name or 'an earlier tensor'} ({block.size} bytes)")
        for one in self._inventory.tensors:
            tensor = one.tensor()
            if tensor is not None and _paths.view_of(tensor) != one.view:
                raise UnsaveableError(f"it changes the shape or the storage of {_paths.describe(one.path)}")
            # A new tensor can take the very block of the one that it replaces.
            now = _paths.resolve(self._roots, one.path) if tensor is None else None
            if _paths.view_of(now) == one.view and now._base is None:  # type: ignore[attr-defined]
                raise UnsaveableError(f"it replaces {_paths.describe(one.path)}")

    def _replace_result(self, holder: list[Any], result: _results.Saved, writer: _results.Writer) -> None:
        """Once the result is gone, an output that is still in use shows that the program has kept it."""
        try:
            _results.read(result, self._roots, writer.storages, writer.graphs.__getitem__)
        except Exception as error:
            raise UnsaveableError(f"its result cannot be unpickled: {error}") from None
        holder.clear()
        try:
            if _kept_outputs(result, writer):
                gc.collect()
                self._check_for_escapes(_kept_outputs(result, writer))
        finally:
            holder.append(_results.read(result, self._roots, writer.storages, writer.graphs.__getitem__))

    @staticmethod
    def _check_allocations(allocated: list[Range], segments: list[Range]) -> None:
        for one in allocated:
            if not _layout.any_overlap([one], segments):
                raise UnsaveableError(
                    f"state escapes from it: {one.size} bytes of pinned or a library's memory outlive it"
                )
