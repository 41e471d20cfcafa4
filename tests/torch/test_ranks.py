"""Ranks of torch.distributed restore together, or not at all."""


def test_all_reduces_restore_and_one_ranks_miss_is_everyones(program):
    starts = program("ranks.py", MEDUSA_EMULATOR_DEVICES="2")
    normal = starts.normal()
    assert [one["shown"][0] for one in normal.results] == [[1 * 1 + 2 * 2 + 1] * 8] * 2
    starts.capture()

    restored = starts.restore()
    assert restored.results == normal.results
    for rank in (0, 1):
        assert list(restored.outcomes(rank).values()) == [
            "always_runs",
            "restored",
            "always_runs",
            "restored",
        ]
    assert "creates an NCCL communicator" in restored.message("step 8")

    shifted = starts.restore("shifted")
    assert shifted.results == normal.results
    assert [shifted.outcomes(rank)["step 6"] for rank in (0, 1)] == ["peer_miss", "condition_failed"]
