"""What a stage returns: plain data and nested containers, with tensors and graphs at any depth.

It is pickled. A tensor is saved as a view of an address, with no contents, and an object that was there
before the stage as its path. `_functions` says how a function is saved.
"""

import bisect
import functools
import inspect
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from medusa_cuda.torch import _functions, _paths, _sharing
from medusa_cuda.torch._graphs import CapturedGraph
from medusa_cuda.torch._layout import Block, Layout, RestoredBlock
from medusa_cuda.torch._paths import Inventory, Path, Roots

_BY_VALUE = (tuple, frozenset, type, type(len))
_address_of = operator.attrgetter("view.address")


class UnsaveableError(Exception):
    """The stage will always run. The message completes "it always runs: "."""


class Storage(NamedTuple):
    address: int
    size: int
    owner: Path | None  # an earlier tensor with this storage
    span: int  # of its block, if the stage allocated it and it owns that; otherwise 0


class Saved(NamedTuple):
    data: bytes
    storages: list[Storage]
    objects: list[tuple[Path, str]]  # with the names of their types
    graphs: int


def _is_on_pinned_memory(thing: Any) -> bool:
    while type(thing).__name__ == "ndarray":
        thing = thing.base
    return _paths.view_of(thing) is not None and not thing.is_cuda


class Writer(pickle.Pickler):
    """Holds the result's graphs and storages, and nothing else of it."""

    def __init__(self, inventory: Inventory, before: Layout, after: Layout) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, protocol=5)
        self._inventory, self._before, self._after = inventory, before, after
        self._seen: dict[int, tuple[object, object]] = {}
        self._storage_numbers: dict[int, int] = {}
        self._records: list[Storage] = []
        self._objects: list[tuple[Path, str]] = []
        self.graphs: list[CapturedGraph] = []
        self.storages: list[torch.UntypedStorage] = []
        self.copied: set[int] = set()  # the ids of the objects that are saved by value
        self.has_closures = False

    def write(self, result: object) -> Saved:
        try:
            self.dump(result)
            self.copied = {identity for identity, (_, reference) in self._seen.items() if reference is None}
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise UnsaveableError(f"its result cannot be pickled: {error}") from None
        finally:
            self._seen.clear()
            self.clear_memo()
        return Saved(self._output.getvalue(), self._records, self._objects, len(self.graphs))

    def persistent_id(self, thing: Any) -> object:
        if type(thing) in _paths.SCALARS or issubclass(type(thing), _BY_VALUE):
            return None
        if id(thing) not in self._seen:
            # The pickler asks about a reference's parts too, so those are only tuples and scalars.
            found = self._reference(thing)
            self._seen[id(thing)] = (thing, found and (len(self._seen), *found))
        return self._seen[id(thing)][1]

    def reducer_override(self, thing: Any) -> Any:
        reduced = _functions.reduced(thing)
        holds_object = isinstance(thing, _sharing.CALLABLES) and not inspect.ismodule(
            getattr(thing, "__self__", 0)
        )
        self.has_closures |= holds_object or reduced is not NotImplemented
        return reduced

    def _reference(self, thing: Any) -> tuple[Any, ...] | None:
        if type(thing) is types.FunctionType and thing in _functions.OWN:
            return None
        has_name = isinstance(thing, (types.FunctionType, types.ModuleType))
        path = (_functions.path_by_name(thing) if has_name else None) or self._inventory.path_of(thing)
        if path is not None:
            self._objects.append((_paths.without_secrets(path), type(thing).__qualname__))
            return ("object", len(self._objects) - 1)
        if isinstance(thing, CapturedGraph) and thing.medusa_pool is not None:
            if thing.medusa_device != torch.cuda.current_device():
                raise UnsaveableError(
                    f"it has a graph on cuda:{thing.medusa_device}, which is not the current device"
                )
            self.graphs.append(thing)
            return ("graph", len(self.graphs) - 1)
        if isinstance(thing, torch.UntypedStorage) and thing.device.type == "cuda":
            raise UnsaveableError("its result has a bare storage; return a tensor")
        if _is_on_pinned_memory(thing):  # a copy would not see what the graphs write there
            raise UnsaveableError("its result has a view of pinned memory; take the view outside the stage")
        if not _paths.is_tensor(thing) or not thing.is_cuda:
            return None
        if (
            type(thing) is not torch.Tensor
            or thing.layout != torch.strided
            or thing.is_quantized
            or thing.is_nested
        ):
            raise UnsaveableError(
                "its result has a tensor that is sparse, nested, quantized or of a subclass"
            )
        if thing.device.index != torch.cuda.current_device():
            raise UnsaveableError(
                f"its result has a tensor on {thing.device}, which is not the current device"
            )
        shape = (thing.storage_offset(), tuple(thing.shape), thing.stride())
        return (
            "tensor",
            self._number_of(thing.untyped_storage()),
            str(thing.dtype).removeprefix("torch."),
            shape,
            thing.is_conj(),
            thing.is_neg(),
        )

    def _number_of(self, storage: Any) -> int:
        if storage._cdata not in self._storage_numbers:
            address = storage.data_ptr()
            block = self._after.blocks.get(address)
            # Engines make views that own nothing, so that later graphs can reuse an output's memory.
            is_own = block is not None and storage.resizable() and self._before.blocks.get(address) != block
            owner = None if is_own else self._owner_of(storage)
            self._storage_numbers[storage._cdata] = len(self._records)
            self._records.append(
                Storage(address, storage.nbytes(), owner, block.span if block and is_own else 0)
            )
            self.storages.append(storage)
        return self._storage_numbers[storage._cdata]

    @functools.cached_property
    def _earlier_tensors(self) -> list[_paths.ReachableTensor]:
        return sorted(self._inventory.tensors, key=_address_of)

    def _owner_of(self, storage: Any) -> Path | None:
        first, end = (
            bisect.bisect_left(self._earlier_tensors, storage.data_ptr() + offset, key=_address_of)
            for offset in (0, storage.nbytes())
        )
        for one in self._earlier_tensors[first:end]:
            tensor = one.tensor()
            if tensor is not None and tensor.untyped_storage() is storage:
                path = self._inventory.path_of(tensor)
                return path and _paths.without_secrets(path)
        return None


class _Memory:
    """Gives PyTorch an address, and lives as long as the tensors on it."""

    def __init__(self, storage: Storage, keeps_alive: object) -> None:
        self.keeps_alive = keeps_alive
        self.__cuda_array_interface__ = {
            "shape": (storage.size,),
            "typestr": "|u1",
            "data": (storage.address, False),
            "version": 2,
        }


def restored_storages(saved: Saved, roots: Roots, pool: object) -> list[torch.UntypedStorage]:
    """The pieces of a model reuse a few addresses, so equal storages that own nothing are made only once."""
    device = torch.device("cuda", torch.cuda.current_device())
    borrowed = functools.cache(torch._C._construct_storage_from_data_pointer)

    def restored(storage: Storage) -> torch.UntypedStorage:
        if storage.owner:
            owner: Any = _paths.resolve(roots, storage.owner)
            if _paths.view_of(owner) and owner.untyped_storage().data_ptr() == storage.address:
                return owner.untyped_storage()
        if storage.size == 0:
            return torch.UntypedStorage(0, device=device)
        if storage.span == 0:
            return borrowed(storage.address, device, storage.size)
        block = Block(storage.address, storage.size, storage.span, in_graph_pool=True)
        return torch.as_tensor(_Memory(storage, RestoredBlock(block, pool)), device=device).untyped_storage()

    return list(map(restored, saved.storages))


class _Reader(pickle.Unpickler):
    def __init__(
        self, saved: Saved, roots: Roots, storages: list[Any], graph: Callable[[int], object]
    ) -> None:
        super().__init__(io.BytesIO(saved.data))
        self._saved, self._roots, self._storages, self._graph = saved, roots, storages, graph
        self._made: dict[int, object] = {}
        self._tensors: dict[object, Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        # multiprocessing imports the script under another name.
        return super().find_class(
            module if module in sys.modules or module != "__mp_main__" else "__main__", name
        )

    def persistent_load(self, reference: Any) -> object:
        if type(reference) is bytes:  # as in older archives
            reference = pickle.loads(reference)
        identity, kind, number = reference[:3]
        if identity not in self._made:
            if kind == "tensor":
                self._made[identity] = self._tensor(self._storages[number], reference[3:])
            elif kind == "graph":
                self._made[identity] = self._graph(number)
            else:
                self._made[identity] = _paths.resolve(self._roots, self._saved.objects[number][0])
        return self._made[identity]

    def _tensor(self, storage: Any, form: tuple[Any, ...]) -> object:
        if (twin := self._tensors.get((id(storage), form))) is not None:
            return twin.data  # a new tensor with the same view, and much the quickest way to one
        dtype, shape, is_conjugate, is_negative = form
        dtype = getattr(torch, dtype) if type(dtype) is str else dtype
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *shape)
        tensor = tensor.conj() if is_conjugate else tensor
        return self._tensors.setdefault(
            (id(storage), form), torch._neg_view(tensor) if is_negative else tensor
        )


def read(saved: Saved, roots: Roots, storages: list[Any], graph: Callable[[int], object]) -> object:
    return _Reader(saved, roots, storages, graph).load()
