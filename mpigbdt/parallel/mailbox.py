"""Messages between ranks that are on different fits or idle, and so share no collective."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from mpigbdt.parallel.watchdog import Watchdog

_MESSAGE_TAG = 1  # Transfers of arrays have tag 0.
_PAYLOAD, _HEARTBEAT, _FAILURE = range(3)  # These are the message types.
_MAX_POLL_SECONDS = 0.02


class Mailbox:
    """Sends and receives one rank's asynchronous messages. Only `flush` is collective."""

    def __init__(self, mpi_comm: MPI.Intracomm, watchdog: Watchdog) -> None:
        self._mpi_comm = mpi_comm
        self._watchdog = watchdog
        self._sent_counts = np.zeros(mpi_comm.size, np.int64)  # It is indexed by target rank.
        self._received_count = 0
        self._send_requests: list[MPI.Request] = []
        self._payloads: list[Any] = []
        self._next_heartbeat_time = 0.0
        self._has_sent_failure = False
        self.has_received_failure = False

    def send_payload(self, payload: object, ranks: Iterable[int]) -> None:
        """Send the Python object `payload` to each of `ranks` except this one."""
        self._send_message((_PAYLOAD, payload), ranks)

    def send_heartbeat(self) -> None:
        """Notify the ranks that time their idle waits that this rank advances, at a bounded rate."""
        if time.monotonic() >= self._next_heartbeat_time:
            self._next_heartbeat_time = time.monotonic() + self._watchdog.heartbeat_interval
            self._send_message((_HEARTBEAT, None), self._watchdog.reporting_ranks)

    def send_failure(self) -> None:
        """Notify all other ranks, once, that they must end their fits."""
        if not self._has_sent_failure:
            self._has_sent_failure = True
            self._send_message((_FAILURE, None), range(self._mpi_comm.size))

    def take_payloads(self) -> list[Any]:
        """Remove and return the payloads that have arrived."""
        self.poll()
        payloads = self._payloads
        self._payloads = []
        return payloads

    def poll(self) -> None:
        """Receive the messages that have arrived, and release the sent ones if all were delivered.

        It leaves the rest for the next call once it has taken both one message per rank and
        _MAX_POLL_SECONDS. Otherwise, ranks that send faster than this one receives would starve it.
        """
        deadline = time.monotonic() + _MAX_POLL_SECONDS
        message_count = 0
        while self._mpi_comm.Iprobe(tag=_MESSAGE_TAG):
            with self._watchdog:  # It also restarts the timer of an idle wait, as a heartbeat must.
                self._receive_message()
            message_count += 1
            if message_count >= self._mpi_comm.size and time.monotonic() > deadline:
                break
        if self._send_requests and MPI.Request.Testall(self._send_requests):
            self._send_requests.clear()

    def flush(self) -> None:
        """Deliver every message of every rank, so that a later job's communicator cannot receive one."""
        self._mpi_comm.Allreduce(MPI.IN_PLACE, self._sent_counts)
        if not self._sent_counts.any():
            return
        while self._received_count < self._sent_counts[self._mpi_comm.rank]:
            self._receive_message()
        MPI.Request.Waitall(self._send_requests)
        # Without this barrier, a later message could be counted instead of an earlier one.
        self._mpi_comm.Barrier()
        self._send_requests.clear()
        self._sent_counts.fill(0)
        self._received_count = 0
        self._has_sent_failure = False
        self.has_received_failure = False

    def _send_message(self, message: tuple[int, object], ranks: Iterable[int]) -> None:
        """Start a nonblocking send of `message`, a (type, payload) pair, to `ranks` except this one."""
        for rank in {*ranks} - {self._mpi_comm.rank}:
            self._send_requests.append(self._mpi_comm.isend(message, rank, _MESSAGE_TAG))
            self._sent_counts[rank] += 1

    def _receive_message(self) -> None:
        """Block until one message arrives from any rank, and record its payload or failure."""
        message_type, payload = self._mpi_comm.recv(tag=_MESSAGE_TAG)
        self._received_count += 1
        if message_type == _FAILURE:
            self.has_received_failure = True
        elif message_type == _PAYLOAD:
            self._payloads.append(payload)
