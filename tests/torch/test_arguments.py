"""Bad input gets an error that names the cause, with or without Medusa."""

import pytest

import medusa_cuda.torch as medusa


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: medusa.graph("", lambda: 1), ValueError, "name"),
        (lambda: medusa.graph("a\0b", lambda: 1), ValueError, "zero character"),
        (lambda: medusa.graph("g", 3), TypeError, "needs a callable, and was given a int"),
        (lambda: medusa.graph("g", lambda: 1, warmup=-1), ValueError, "warmup"),
        (lambda: medusa.graph("g", lambda: 1, pool="mine"), TypeError, "graph_pool_handle"),
        (lambda: medusa.value("blocks", lambda: {1, 2}), TypeError, "value 'blocks' is not JSON"),
        (lambda: medusa.track(steps=[3]), TypeError, r"steps\[0\] is a int"),
        (lambda: medusa.configure(model=object()), TypeError, "setting 'model'"),
        (lambda: medusa.answer("logits", {"a": 1.0}), TypeError, "answer 'logits' has a dict"),
        (lambda: medusa.answer("logits", [1.0, "a"]), TypeError, "answer 'logits' has a str"),
        (lambda: medusa.set_ranks(2, 2), ValueError, "rank 2"),
    ],
)
def test_a_mistake_is_named(call, kind, text):
    with pytest.raises(kind, match=text):
        call()
    assert medusa.value("the next stage", lambda: (1, 2)) == [1, 2]
