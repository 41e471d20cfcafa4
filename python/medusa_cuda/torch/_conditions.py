"""What has to hold, tensor by tensor, for a stage to restore."""

import gc
from collections.abc import Sequence
from typing import NamedTuple

from medusa_cuda.api import Range
from medusa_cuda.torch import _config, _layout, _listed, _paths, _results, _sources, _tracking, _used
from medusa_cuda.torch._layout import Block, Layout
from medusa_cuda.torch._paths import Inventory, Path, Roots, View

# An earlier stage has these among its conditions, and a stage restores only after the earlier ones.
_recorded_sources: dict[str, str] = {}
_surplus = (0, 0)  # of live blocks over the capture's, which collecting garbage did not remove


class Condition(NamedTuple):
    switches: dict[str, str]
    sources: dict[str, str]
    facts: dict[str, str]  # for the rules of `_listed`
    totals: tuple[int, int]
    blocks: list[tuple[int, int]]  # that the stage uses, apart from those in `groups`
    # Older archives have no `groups`, and give all their paths and tensors here.
    paths: list[tuple[int, Path]]
    tensors: list[tuple[View, int]]
    namesakes: dict[int, list[int]]  # for the `Block.group` of each used block, all its ordinary blocks
    vacant: list[Range]  # in shared pools, which its graphs may write
    numbers: list[tuple[Path, str]]  # for the rules of `_listed`
    groups: Sequence[_used.Group] = ()  # of the used tensors that a path leads to


def switches() -> dict[str, str]:
    return _config.switches() | {"the list of tracked modules in training mode": _tracking.training()}


def record(
    at_begin: dict[str, str],
    before: Layout,
    inventory: Inventory,
    roots: Roots,
    used: list[Range],
    numbers: list[tuple[Path, str]],
) -> Condition:
    blocks = before.blocks_used(used)
    addresses_used = {part.address for part in used}
    tensors = []
    for one in inventory.tensors:
        holders = before.overlapping(Range(one.view.address, 1))
        is_used = holders[0] in blocks if holders else one.view.address in addresses_used
        # What the stage itself assigns to would be different after a skipped stage.
        if is_used and _paths.resolve(roots, one.path) is one.tensor():
            tensors.append((_paths.without_secrets(one.path), one.view, holders[0].address if holders else 0))
    with_paths = {address for _, _, address in tensors}
    groups = before.addresses_by_group()
    # A graph may keep its temporaries in any pool but the default one, as engines do with NCCL's memory.
    touched = (one for one in before.segments if one.pool != _layout.DEFAULT_POOL)
    return Condition(
        at_begin,
        {name: digest for name, digest in _sources.own_modules().items() if name not in _recorded_sources},
        _listed.new_facts(),
        before.totals(),
        sorted((block.address, block.size) for block in blocks if block.address not in with_paths),
        [],
        [],
        {block.group: groups[block.group] for block in sorted(blocks) if not block.in_graph_pool},
        [free for one in touched for free in one.free if _layout.any_overlap([free], used)],
        _listed.unchanged(roots, numbers),
        list(_used.grouped(tensors, before.sizes)),
    )


def note_saved(condition: Condition) -> None:
    _recorded_sources.update(condition.sources)
    _listed.note_saved(condition.facts)


def _changed_setting(condition: Condition, roots: Roots) -> str | None:
    now = switches()
    for name, text in condition.switches.items():
        if now.get(name) != text:
            return f"{name} was {text} at capture, and is now {now.get(name, 'not there')}"
    for name, digest in condition.sources.items():
        if _sources.has_changed(name, digest):
            return f"the source of module {name} has changed"
    return _listed.difference(condition.facts, condition.numbers, roots)


def _changed_memory(condition: Condition, layout: Layout, roots: Roots) -> str | None:
    identified: set[int] = set()  # the blocks that a path has led into
    blocks = list(condition.blocks)
    for group in (_used.Group(condition.paths, condition.tensors, []), *condition.groups):
        if group.is_surely_in_place(roots, layout.sizes):
            identified |= group.addresses
            continue
        blocks += group.blocks
        found = _paths.resolve_all(roots, group.paths)
        for (path, thing), (was, block_address) in zip(found, group.tensors, strict=True):
            now = _paths.view_of(thing)
            if now == was:
                identified.add(block_address)
            elif now is not None:  # with nothing there, a skipped stage may have been the one to put it there
                return f"tensor {_paths.describe(path)} was {View(*was)}, and is now {now}"

    for address, size in sorted(blocks):
        block: Block | None = layout.blocks.get(address)
        if block is None or block.size != size:
            return f"it needs a tensor of {size} bytes at {address:#x}, and there is none now"
        if address in identified or block.group not in condition.namesakes or block.in_graph_pool:
            continue
        then, present = condition.namesakes[block.group], layout.addresses_by_group()[block.group]
        if then != present:
            return (
                f"it needs the tensor of {size} bytes at {address:#x}, but the tensors of that size are not "
                f"where they were ({len(then)} at capture, {len(present)} now)"
            )
    for vacant in condition.vacant:
        for block in layout.overlapping(Range(*vacant)):
            kind = "output" if block.in_graph_pool else "tensor"
            return f"its graphs would overwrite the {kind} at {block.address:#x}, which was freed at capture"
    return None


def _missing_object(result: _results.Saved, roots: Roots) -> str | None:
    for path, kind in result.objects:
        if type(_paths.resolve(roots, path)).__qualname__ != kind:
            return f"its result refers to {_paths.describe(path)}, which is no longer a {kind}"
    return None


def why_not(condition: Condition, result: _results.Saved, roots: Roots) -> str | None:
    """Why the stage cannot restore. It leaves the allocator as the stage found it at capture."""
    global _surplus

    uses_no_memory = not (condition.blocks or condition.groups or condition.vacant)  # as a warm-up

    def surplus_in(layout: Layout) -> tuple[int, int]:
        count, size = layout.totals()
        return count - condition.totals[0], size - condition.totals[1]

    # Collecting takes longer than all the rest, so it is done only if garbage may be holding tensors.
    _layout.release_cache(collect=False)
    layout = Layout(_layout.recent(for_totals=uses_no_memory))
    surplus = surplus_in(layout)
    if surplus != _surplus and gc.collect() != 0:
        _layout.release_cache(collect=False)
        layout = Layout(_layout.recent(for_totals=uses_no_memory))
        surplus = surplus_in(layout)
    _surplus = surplus
    return (
        _changed_setting(condition, roots)
        or _changed_memory(condition, layout, roots)
        or _missing_object(result, roots)
    )
