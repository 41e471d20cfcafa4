"""Ranks of torch.distributed restore together, or not at all."""

import concurrent.futures
import datetime
import importlib.util
import os
import signal
import subprocess
import sys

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

    # A tensor now lies where the graph kept its temporary.
    taken = starts.restore("taken")
    assert taken.results == [one | {"kept": [7] * 8} for one in restored.results]
    assert "would overwrite the tensor" in taken.message("step")


def new_process(rank, store=None):
    """A copy of the module of its own, as a new process has."""
    spec = importlib.util.spec_from_file_location("ranks", _ranks.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._members[:], module._rank, module._given_store = [0, 1, 2], rank, store
    return module


@pytest.mark.parametrize("earlier_votes", [0, 1])
@pytest.mark.parametrize("missing", [0, 1])
def test_a_vote_names_the_rank_that_does_not_come(monkeypatch, missing, earlier_votes):
    server = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = [new_process(rank, distributed.TCPStore("127.0.0.1", server.port)) for rank in range(3)]

    def vote(rank):
        return ranks[rank].gather("x")

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for _ in range(earlier_votes):
            assert list(threads.map(vote, range(3))) == [["x"] * 3] * 3
        monkeypatch.setenv("MEDUSA_PEER_TIMEOUT", "1")
        for one in [threads.submit(vote, rank) for rank in range(3) if rank != missing]:
            with pytest.raises(TimeoutError, match=f"^rank {missing} has not joined the vote in 0.9 s"):
                one.result()


@pytest.mark.parametrize("timeout", ["", "0"])
def test_a_vote_waits_longer_than_its_stores_own_timeout(monkeypatch, timeout):
    monkeypatch.setenv("MEDUSA_PEER_TIMEOUT", timeout)
    store = distributed.HashStore()
    store.set_timeout(datetime.timedelta(milliseconds=10))
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        early = [threads.submit(new_process(rank, store).gather, rank) for rank in range(2)]
        assert not concurrent.futures.wait(early, timeout=0.2).done
        assert new_process(2, store).gather(2) == early[0].result() == early[1].result() == [0, 1, 2]


@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGSTOP, "has not answered in 1 s"), (signal.SIGKILL, "has gone")]
)
def test_a_gather_ends_if_the_process_that_keeps_the_store_fails(monkeypatch, fault, words):
    code = (
        "from torch.distributed import TCPStore;"
        "s = TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False);"
        "print(s.port, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as keeper:
        try:
            rank = new_process(1, distributed.TCPStore("127.0.0.1", int(keeper.stdout.readline())))
            monkeypatch.setenv("MEDUSA_PEER_TIMEOUT", "1")
            keeper.send_signal(fault)
            os.waitid(os.P_PID, keeper.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            with pytest.raises(OSError, match=f"which rank 0 or the launcher keeps, {words}"):
                rank.gather("x")
        finally:
            keeper.kill()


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
