"""Ranks of torch.distributed restore together, or not at all."""

import concurrent.futures
import importlib.util

import torch.distributed as distributed

from medusa_cuda.torch import _ranks


def test_all_reduces_restore_and_one_ranks_miss_is_everyones(program):
    starts = program("ranks.py", MEDUSA_EMULATOR_DEVICES="2")
    normal = starts.normal()
    assert [one["shown"][0] for one in normal.results] == [[1 * 1 + 2 * 2 + 1] * 8] * 2
    starts.capture()

    restored = starts.restore("outlives")
    assert restored.log.count("refused: graph 'step 6' has gone") == 2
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


def test_restarted_workers_do_not_read_the_votes_of_earlier_ones(monkeypatch):
    store = distributed.HashStore()
    monkeypatch.setattr(distributed.distributed_c10d, "_get_default_store", lambda: store)

    def vote(rank, attempt):
        """With a copy of the module of its own, as a new process has."""
        spec = importlib.util.spec_from_file_location("ranks", _ranks.__file__)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module._members[:], module._rank = [0, 1, 2], rank
        return module.allgather(bytes([attempt]))

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for attempt, order in enumerate(([0, 1, 2], [0, 2, 1], [2, 1, 0])):
            votes = []
            for rank in order:
                votes.append(threads.submit(vote, rank, attempt))
                if len(votes) < len(order):  # no rank has all the votes until the last has come
                    assert not concurrent.futures.wait(votes, timeout=0.1).done
            assert [one.result() for one in votes] == [[bytes([attempt])] * 3] * 3
