"""The collectives, also with arrays that span several messages, and a failure on one rank."""

import sys
import time

import numpy as np
import pytest

from mpigbdt.errors import InputError
from mpigbdt.parallel import job_log

pytestmark = pytest.mark.multi_rank


@pytest.fixture(params=[2**30, 24], ids=["one_message", "several_messages"], autouse=True)
def max_message_bytes(request, comm, monkeypatch):
    """Run each test with the default message size limit, and with a tiny one."""
    if comm.size > 1:
        monkeypatch.setattr(sys.modules[type(comm).__module__], "MAX_MESSAGE_BYTES", request.param)


def make_rank_array(rank, length=11):
    """Return an integer array of `length` elements that differs for each `rank`."""
    return np.arange(length) * (rank + 1)


def test_reductions(comm):
    all_arrays = np.array([make_rank_array(rank) for rank in range(comm.size)])
    for name, ufunc in {"sum": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or}.items():
        assert (comm.allreduce(make_rank_array(comm.rank), name) == ufunc.reduce(all_arrays)).all()
    assert (comm.allgather_stacked(make_rank_array(comm.rank)) == all_arrays).all()
    assert comm.allreduce_sum(2**40 + comm.rank) == sum(range(2**40, 2**40 + comm.size))


def test_custom_allreduce_combines_every_rank(comm):
    is_combined = np.arange(comm.size) == comm.rank
    maxima = make_rank_array(comm.rank)

    def combine_arrays(received_flags, received_maxima):
        is_combined[received_flags] = True
        np.maximum(maxima, received_maxima, out=maxima)

    comm.allreduce_custom((is_combined, maxima), combine_arrays)
    assert is_combined.all()
    assert (maxima == make_rank_array(comm.size - 1)).all()


def test_collectives_with_uneven_counts(comm):
    ranks = range(comm.size)
    counts = 5 * np.arange(comm.size)[::-1] if comm.size > 1 else np.array([1])
    start = counts[: comm.rank].sum()
    expected_parts = [
        make_rank_array(rank, counts.sum())[start : start + counts[comm.rank]] for rank in ranks
    ]
    assert (
        comm.reduce_scatter(make_rank_array(comm.rank, counts.sum()), counts) == sum(expected_parts)
    ).all()

    received, receive_counts = comm.alltoallv(make_rank_array(comm.rank, counts.sum()), counts)
    assert received.tolist() == np.concatenate(expected_parts).tolist()
    assert (receive_counts == counts[comm.rank]).all()

    concatenated, _ = comm.allgatherv(make_rank_array(comm.rank, counts[comm.rank]))
    expected = np.concatenate([make_rank_array(rank, counts[rank]) for rank in ranks])
    assert concatenated.tolist() == expected.tolist()
    assert comm.alltoall([(comm.rank, rank) for rank in ranks]) == [(rank, comm.rank) for rank in ranks]


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("error_type", [InputError, ZeroDivisionError])
def test_error_on_one_rank_is_raised_on_all_and_the_communicator_stays_usable(comm, error_type):
    with pytest.raises(error_type, match="on one rank"), comm.propagate_errors():
        if comm.rank == comm.size - 1:
            raise error_type("on one rank")
        comm.allreduce(np.zeros(1000))
    assert comm.allgather(comm.rank) == list(range(comm.size))


def test_only_rank_0_of_the_job_logs_also_through_a_subset(comm, monkeypatch):
    lines = []
    monkeypatch.setattr(job_log, "log_message", lines.append)
    local_comm = comm.create_subset([comm.rank])
    for logging_comm in (comm, local_comm):
        job_log.log_for_job(logging_comm, "repeated")
        job_log.log_once_for_job(logging_comm, "once")
    assert lines == (["repeated", "once", "repeated"] if comm.is_master else [])


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("reports_progress", [False, True])
def test_error_during_an_idle_wait_is_raised_on_all_ranks(comm, reports_progress):
    def raise_error():
        comm.send_message("failing", range(comm.size))
        raise MemoryError("while idle")

    def work_until_notified():
        """Return after the master's message or, with `reports_progress`, raise after its failure."""
        while not comm.receive_messages() or reports_progress:
            time.sleep(0.001)
            if reports_progress:
                comm.report_progress(sends_heartbeat=False)

    with (
        pytest.raises(MemoryError, match="while idle"),
        comm.propagate_errors(),
        comm.poll_while_idle(raise_error),
    ):
        with comm.propagate_errors(is_idle=comm.is_master):
            if not comm.is_master:
                work_until_notified()
        comm.allreduce(np.zeros(1000))
    assert comm.allgather(comm.rank) == list(range(comm.size))
