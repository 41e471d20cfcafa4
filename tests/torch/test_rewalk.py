"""Between stages, only what has changed is read again. The result must always be that of a whole walk."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import numpy
import pytest
import torch

from medusa_cuda.torch import _layout, _paths, _rewalk, _used
from medusa_cuda.torch._values import Split, Walk

GAIN = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def build():
    class Layer(torch.nn.Module):
        shift = 1

        def forward(self, x):
            return x * GAIN

    class Other(Layer):
        pass

    def helper(x, factor=2):
        return x * factor * limit

    limit, model = 3, torch.nn.Sequential(Layer(), Layer())
    first, second = model
    first.weight = torch.nn.Parameter(torch.empty(4, 2, device="cuda"))
    second.weight = torch.nn.Parameter(torch.empty(4, 2, device="cuda"))
    first.weight.note = 1
    first.gain = float("1.5")
    first.config = second.config = types.SimpleNamespace(sizes=[[1, 2], [3]], table={"a": 1, 2: 2}, none=[])
    first.steps = collections.OrderedDict(a=1, b=1)
    first.others = [Slotted(), {"x"}, torch.zeros(2), numpy.zeros(2), functools.partial(helper, 1), (1, [2])]
    first.cache, first.stream, first.shared = [torch.empty(8, device="cuda")], torch.cuda.Stream(), [0]
    return types.SimpleNamespace(**locals(), roots={"model": model, "outside": {"shared": first.shared}})


def twice(thing, name):
    """The second new number may get the address of the first old one."""
    for _ in range(2):
        setattr(thing, name, getattr(thing, name) * 2)


def replace_in_place(layer):
    del layer.cache[0]
    layer.cache.append(torch.empty(9, device="cuda"))


CHANGES = {
    "number": lambda it: twice(it.first, "gain"),
    "new attribute": lambda it: setattr(it.second, "gain", 1),
    "renamed attribute": lambda it: vars(it.first).update(scale=vars(it.first).pop("gain")),
    "attribute of an object": lambda it: setattr(it.first.config, "sizes", None),
    "training": lambda it: it.second.eval(),
    "hook": lambda it: it.second.register_forward_hook(print),
    "buffer": lambda it: it.second.register_buffer("extra", None),
    "submodule": lambda it: it.second.add_module("extra", it.Layer()),
    "swapped submodules": lambda it: it.model._modules.update({"0": it.second, "1": it.first}),
    "tied weights": lambda it: setattr(it.second, "weight", it.first.weight),
    "weight's shape": lambda it: setattr(it.first.weight, "data", it.first.weight.view(8)),
    "weight's dtype": lambda it: it.second.half(),
    "weight on the host": lambda it: it.second.cpu(),
    "weight's attribute": lambda it: setattr(it.first.weight, "note", 2),
    "weight's first attribute": lambda it: setattr(it.second.weight, "note", 2),
    "replaced tensor": lambda it: replace_in_place(it.first),
    "class": lambda it: setattr(it.second, "__class__", it.Other),
    "class's value": lambda it: setattr(it.Layer, "shift", 2),
    "method": lambda it: setattr(it.Layer, "forward", it.helper),
    "method's code": lambda it: setattr(it.Layer.forward, "__code__", (lambda self, x: x).__code__),
    "global": lambda it: globals().update(GAIN=GAIN + 1),
    "default": lambda it: setattr(it.helper, "__defaults__", (3,)),
    "cell": lambda it: setattr(it.helper.__closure__[0], "cell_contents", 4),
    "item moved to the next list": lambda it: it.first.config.sizes[1].insert(
        0, it.first.config.sizes[0].pop()
    ),
    "first item": lambda it: it.first.config.none.append(0),
    "equal key": lambda it: it.first.config.table.update({2.0: it.first.config.table.pop(2)}),
    "equal value": lambda it: it.first.config.table.update(a=True),
    "order": lambda it: it.first.steps.move_to_end("a"),
    "equal copy": lambda it: setattr(it.second, "config", types.SimpleNamespace(**vars(it.first.config))),
    "slot": lambda it: setattr(it.first.others[0], "gain", 2.0),
    "set": lambda it: it.first.others[1].add("y"),
    "CPU tensor": lambda it: it.first.others[2].add_(1),
    "array": lambda it: it.first.others[3].fill(1),
    "keyword": lambda it: it.first.others[4].keywords.update(factor=1),
    "inside a tuple": lambda it: it.first.others[5][1].append(1),
    "shared with the outside": lambda it: it.first.shared.clear(),
    "no longer shared": lambda it: it.roots["outside"].update(shared=[0]),
    "shorter path from outside": lambda it: it.roots.update(config=it.first.config),
    "earlier path of one length": lambda it: it.roots.update(
        model=it.roots.pop("model"), outside={"a": [it.first.config], **it.roots["outside"]}
    ),
    "longer path from outside": lambda it: it.roots["outside"].update(z=[[[it.first.config]]]),
    "another model": lambda it: it.roots.update(model=it.second),
}
NAMES = [
    *("training", "_forward_hooks", "weight", "note", "gain", "scale", "config", "sizes", "table", "none"),
    *("steps", "others", "cache", "stream", "shared"),
]


@pytest.fixture(params=[None, NAMES], ids=["all attributes", "named ones"])
def rules(request, monkeypatch):
    monkeypatch.setattr(_rewalk, "_inside", None)
    monkeypatch.setattr(_rewalk, "_whole_walks", 0)
    return _rewalk.Rules(["forward", "shift"], request.param, False)


def found(rules, roots):
    outer, inner, streams = _rewalk.find(rules, [], roots)
    return outer.entries | inner.entries, streams


def walked(rules, roots):
    walk = Walk(rules.methods, rules.names).run(roots)
    return walk.table, walk.streams


def test_an_unchanged_model_is_not_walked_again(rules):
    it = build()
    first = _rewalk.find(rules, [], it.roots | {"the callable": lambda n=1: it.model})
    roots = it.roots | {"the callable": lambda n=2: it.model}
    assert _rewalk.find(rules, [], roots).inner is first.inner
    assert found(rules, roots) == walked(rules, roots)


def test_a_model_that_only_the_callable_leads_to_is_not_walked_again(rules):
    model = build().model
    tables = [_rewalk.find(rules, [], {"the callable": lambda n=n: model(n)}).inner for n in range(2)]
    assert tables[0] is tables[1]
    assert "the callable > model.0.gain" in tables[0].entries


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_found(rules, name):
    it = build()
    before = found(rules, it.roots)
    assert _rewalk._inside is not None
    CHANGES[name](it)
    assert before != found(rules, it.roots) == walked(rules, it.roots)


def test_a_path_that_becomes_left_out_is_left_out(rules):
    roots = build().roots
    assert "model.0.gain" in _rewalk.find(rules, [], roots).inner.entries
    assert "model.0.gain" not in _rewalk.find(rules, ["model.0.gain"], roots).inner.entries


def test_the_inner_table_has_what_lies_inside_modules(rules):
    split = Split()
    outer = Walk(rules.methods, rules.names, split=split).run(build().roots).table
    assert list(outer) == [
        "model (its order)",
        "model",
        "outside",
        "outside['shared']",
        "outside['shared'][0]",
    ]
    assert all(path.startswith("model.") for path in split.inner_table)


def test_nothing_is_kept_alive_between_stages(rules):
    it = build()
    found(rules, it.roots)
    cache, weight = weakref.ref(it.first.cache[0]), weakref.ref(it.first.weight)
    gc.disable()
    try:
        it.first.cache = it.first.weight = None
        assert (cache(), weight()) == (None, None)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.weight, "data", layer.weight.clone()),
        lambda layer: setattr(layer.weight, "data", layer.weight[:2]),
        lambda layer: setattr(layer.weight, "data", layer.weight.as_strided((4, 2), (1, 4))),
        lambda layer: layer.cache.append(layer.cache.pop().view(torch.int32)),
        lambda layer: layer.cache.clear(),
        lambda layer: delattr(layer, "weight"),
    ],
    ids=["address", "shape", "strides", "dtype", "item", "attribute"],
)
def test_a_tensor_that_changes_between_stages_is_not_in_place(change):
    it = build()
    used = [(one.path, one.view, one.view.address) for one in _paths.Inventory(it.roots).tensors]
    sizes = _layout.Layout().sizes
    (group,) = _used.grouped(used, sizes)
    assert [group.is_surely_in_place(it.roots, sizes) for _ in range(2)] == [False, True]
    assert not group.is_surely_in_place(it.roots, sizes | {used[0][2]: 1})
    change(it.first)
    assert not group.is_surely_in_place(it.roots, sizes)


def test_the_recent_blocks_follow_the_allocator():
    def blocks():
        assert _layout.recent(for_totals=False).blocks == _layout.Layout().blocks
        return _layout.recent(for_totals=False)

    kept = [torch.empty(100, device="cuda") for _ in range(2)]
    first = blocks()
    torch.empty(3, device="cuda")
    assert blocks() is first
    kept[0] = torch.empty(100, device="cuda")  # the totals stay the same
    assert blocks().blocks != first.blocks
    for size in (99, 101):  # these lead to equal statistics
        torch.cuda.reset_accumulated_memory_stats()
        kept[:] = [torch.empty(one, device="cuda") for one in (size, 200 - size)]
        blocks()
