"""Ranks of torch.distributed restore together, or not at all."""

import concurrent.futures
import importlib.util
import threading

import pytest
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


def test_processes_that_share_no_group_vote_through_a_store_and_graphs_may_leave_their_pool(program):
    starts = program("replicas.py", MEDUSA_EMULATOR_DEVICES="2")
    starts.capture()
    restored = starts.restore()
    assert restored.results == [{"rank": rank, "shown": [3 * (rank + 2) + 1] * 8} for rank in (0, 1)]
    assert [restored.outcomes(rank) for rank in (0, 1)] == [{"step": "restored"}] * 2


def new_process(rank):
    """A copy of the module of its own, as a new process has."""
    spec = importlib.util.spec_from_file_location("ranks", _ranks.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._members[:], module._rank = [0, 1, 2], rank
    return module


@pytest.mark.parametrize("earlier_votes", [0, 1])
@pytest.mark.parametrize("missing", [0, 1])
def test_a_vote_names_the_rank_that_does_not_come(monkeypatch, missing, earlier_votes):
    server = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    own = threading.local()
    monkeypatch.setattr(distributed.distributed_c10d, "_get_default_store", lambda: own.store)
    ranks = [(new_process(rank), distributed.TCPStore("127.0.0.1", server.port)) for rank in range(3)]

    def vote(rank):
        module, own.store = ranks[rank]
        return module.gather("x")

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for _ in range(earlier_votes):
            assert list(threads.map(vote, range(3))) == [["x"] * 3] * 3
        monkeypatch.setenv("MEDUSA_PEER_TIMEOUT", "1")
        for one in [threads.submit(vote, rank) for rank in range(3) if rank != missing]:
            with pytest.raises(TimeoutError, match=f"^rank {missing} has not joined the vote in 0.9 s"):
                one.result()


def test_restarted_workers_do_not_read_the_votes_of_earlier_ones(monkeypatch):
    store = distributed.HashStore()
    monkeypatch.setattr(distributed.distributed_c10d, "_get_default_store", lambda: store)

    def vote(rank, attempt):
        return new_process(rank).allgather(bytes([attempt]))

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for attempt, order in enumerate(([0, 1, 2], [0, 2, 1], [2, 1, 0])):
            votes = []
            for rank in order:
                votes.append(threads.submit(vote, rank, attempt))
                if len(votes) < len(order):  # no rank has all the votes until the last has come
                    assert not concurrent.futures.wait(votes, timeout=0.1).done
            assert [one.result() for one in votes] == [[bytes([attempt])] * 3] * 3
