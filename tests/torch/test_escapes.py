"""A stage that leaves state behind runs at every start, and the stages after it still restore."""

import pytest

REASONS = {
    "lazy": "state escapes from it: Lazy#0.offset (32 bytes)",
    "fills in": "it writes Lazy#0.table, and no graph repeats that",
    "writes": "it writes Lazy#0.table",
    "kept": "state escapes from it: Lazy#0.last (32 bytes)",
    "kept under capture": "state escapes from it: Lazy#0.late (32 bytes)",
    "reads the last": 'uses memory of stage "kept under capture"',
    "pinned": "pinned",
    "pinned view": "a view of pinned memory",
    "autograd": "autograd keeps its activations for Lazy#0.history",
    "setting": "it changes flash attention from True to False",
    "local class": "cannot be pickled",
    "replaces": "it replaces Lazy#0.replaced",
    "frees": "it frees Lazy#0.dropped",
    "CPU random": "the CPU's generator",
    "own generator": "generator own_generator",
    "seeds": "it seeds",
    "fails": "discarded",
    "goes": "the CPU's generator",
}


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_only_the_stages_with_escapes_run(program, allocator):
    starts = program("escapes.py", PYTORCH_ALLOC_CONF=allocator)
    normal = starts.normal()
    assert ["lazy", [12.0] * 8] in normal.results[0]["shown"]
    assert "warning" not in starts.capture().log
    restored = starts.restore()
    assert restored.results == normal.results
    running = {name: restored.message(name) for name, how in restored.outcomes().items() if how != "restored"}
    assert running.keys() == REASONS.keys(), running
    for name, reason in REASONS.items():
        assert restored.outcomes()[name] == "always_runs"
        assert reason in running[name]
