"""Signals at random moments end a job within a round, leave no thread, and change no byte of its result.

MPIGBDT_TEST_INTERRUPTS sets the number of signals for each command.
"""

import os
import signal
import threading

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.parallel import team, threads
from tests.io.test_frame_source import get_mpi_comm

pytestmark = pytest.mark.multi_rank

SIGNAL_COUNT = int(os.environ.get("MPIGBDT_TEST_INTERRUPTS", "6"))
LEARNING_RATE = 0.5
SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
FEATURES = pd.DataFrame(np.random.default_rng(0).normal(size=(1800, 3)), columns=[*"abc"])
TARGET = FEATURES.a * FEATURES.b + np.random.default_rng(1).normal(size=1800)


class SignalTimer:
    """Sends a signal to one random rank, at a random moment after a random round of that rank has begun."""

    def __init__(self, comm, monkeypatch):
        self.comm = comm
        self.rng = np.random.default_rng(2)
        self.rounds_until_signal = -1
        self.rounds_after_signal = None
        self.has_model = False
        add_round = Booster.add_round

        def count_round(booster):
            # Only pilot fits have another rate. Those before a job's first round are part of its loading.
            self.has_model |= booster.settings.learning_rate == LEARNING_RATE
            if not self.has_model:
                return add_round(booster)
            self.rounds_until_signal -= 1
            if self.rounds_until_signal == 0:
                signal.setitimer(signal.ITIMER_REAL, self.delay)
            if self.rounds_after_signal is not None:
                self.rounds_after_signal += 1
            return add_round(booster)

        monkeypatch.setattr(Booster, "add_round", count_round)

    def schedule_signal(self, signals, max_rounds):
        """Draw one of `signals`, a target rank, a round below `max_rounds` and a delay for the next job."""
        is_target = self.rng.integers(self.comm.size) == self.comm.rank
        self.signal_number = self.rng.choice(signals)
        self.delay = self.rng.uniform(1e-5, 5e-3)
        round_number = self.rng.integers(1, max_rounds)
        self.rounds_until_signal = round_number if is_target else 0
        self.has_model = False
        self.rounds_after_signal = None

    def send_signal(self, *_):
        """Raise the scheduled signal in this process. This is the handler of SIGALRM."""
        self.rounds_after_signal = 0
        signal.raise_signal(self.signal_number)

    def cancel(self):
        """Discard a signal that has not been sent yet."""
        self.rounds_until_signal = -1
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture
def timer(comm, monkeypatch):
    """A SignalTimer, with a lower threshold so that a small table uses all threads."""
    monkeypatch.setattr(threads, "_MIN_OPERATIONS_PER_WORKER", 100)
    timer = SignalTimer(comm, monkeypatch)
    # A signal that arrives after its job has ended is ignored.
    previous_handlers = {number: signal.signal(number, lambda *_: None) for number in SIGNALS}
    previous_handlers[signal.SIGALRM] = signal.signal(signal.SIGALRM, timer.send_signal)
    yield timer
    timer.cancel()
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


def run_job(command, config, comm):
    """Return the bytes of the command's result."""
    if command == "cv":
        return mpigbdt.cv(config, 3, get_mpi_comm(comm)).scores.tobytes()
    if command == "tune":
        mpigbdt.tune(config, 4, comm=get_mpi_comm(comm))
    else:
        mpigbdt.train(config, get_mpi_comm(comm))
    return comm.broadcast(config["output"].read_bytes() if comm.is_master else None)


@pytest.mark.parametrize("command", ["train", "cv", "tune"])
def test_job_that_is_repeatedly_stopped_gives_the_same_bytes(comm, tmp_path, timer, command):
    config = {
        "data": {"train": FEATURES.assign(y=TARGET), "target": "y"},
        "model": {"learning_rate": LEARNING_RATE, "early_stopping_rounds": 4, "max_depth": 3},
        "output": comm.broadcast(tmp_path) / "model.json",
    }
    expected = run_job(command, config, comm)
    config["run"] = {"threads": 4 if comm.size == 1 else 2}
    thread_count = threading.active_count()
    stop_count = 0
    while stop_count < SIGNAL_COUNT:
        timer.schedule_signal(SIGNALS, max_rounds=40)
        try:
            assert run_job(command, config, comm) == expected
        except mpigbdt.Stopped:
            stop_count += 1
            assert (timer.rounds_after_signal or 0) <= 1
            assert threading.active_count() == thread_count
        timer.cancel()
    assert run_job(command, config, comm) == expected


def test_sigint_on_an_idle_rank_ends_an_estimator_on_all_ranks(comm, timer, monkeypatch):
    monkeypatch.setattr(team, "_MIN_PARALLEL_OPERATIONS", 10**9)
    process_id = comm.allgather(os.getpid())[-1]
    add_round = Booster.add_round

    def interrupt_third_round(booster):
        if booster.rounds == 2:
            os.kill(process_id, signal.SIGINT)
        add_round(booster)

    monkeypatch.setattr(Booster, "add_round", interrupt_third_round)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        mpigbdt.Regressor(rounds=10**6, max_depth=3, comm=get_mpi_comm(comm)).fit(FEATURES, TARGET)
    assert comm.allreduce_sum(1) == comm.size


def test_sigint_ends_an_estimator_on_all_ranks(comm, timer, monkeypatch):
    monkeypatch.setattr(team, "_MIN_PARALLEL_OPERATIONS", 100)
    estimator = mpigbdt.Regressor(
        rounds=10**6, learning_rate=LEARNING_RATE, threads=3, comm=get_mpi_comm(comm)
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    thread_count = threading.active_count()
    for _ in range(SIGNAL_COUNT):
        timer.schedule_signal([signal.SIGINT], max_rounds=10)
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(FEATURES, TARGET)
        assert (timer.rounds_after_signal or 0) <= 1
        assert threading.active_count() == thread_count
