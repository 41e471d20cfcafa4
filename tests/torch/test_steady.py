"""Timing, imports and tensors that no graph uses cause no miss."""

import pytest


@pytest.mark.parametrize(("steady", "after_accident"), [("yes", "restored"), ("", "name_changed")])
def test_only_a_tensor_that_a_graph_uses_must_stay_and_steady_keeps_it(program, steady, after_accident):
    starts = program("steady.py", STEADY=steady)
    starts.capture()
    with starts.forking() as restore:
        found = {one: restore(one) for one in ("eager collector", "imported earlier", "unused moves")}
    assert {variant: start.outcomes()["double"] for variant, start in found.items()} == {
        "eager collector": after_accident,
        "imported earlier": after_accident,
        "unused moves": "restored",
    }
    assert [start.results for start in found.values()] == [[{"sum": 16}]] * 3
