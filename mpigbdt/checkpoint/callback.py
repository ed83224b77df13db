"""Saves a job's state periodically, and saves it and stops after a signal or at the time limit."""

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from mpigbdt.boosting.booster import Booster, Callback
from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint.codec import decode_document, encode_document
from mpigbdt.checkpoint.compatibility import get_requested_settings, merge_saved_state
from mpigbdt.checkpoint.store import TRAIN_JOB, CheckpointStore, JobKind
from mpigbdt.config import Config
from mpigbdt.errors import MpigbdtError, Stopped
from mpigbdt.messages import log_message
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.process import catch_stop_signals

# A stop reason is 0 for none, a signal number, or this value.
_TIME_LIMIT_REASON = 1000
# By default, the interval after a save is at least this multiple of its duration, up to a maximum.
_MIN_INTERVAL_PER_SAVE_DURATION = 200
_MAX_ADAPTIVE_INTERVAL_SECONDS = 1800.0
_SENDS_PER_SAVE = 4  # A group sends its fits to the master this many times in each save interval.
_MASTER_RANK = 0


class _GroupStopped(Exception):
    """Ends the fits of one group, which then waits for the others. Its argument is the stop reason."""


class _GroupState(threading.local):
    """The progress of the group of workers to which the calling thread belongs."""

    def __init__(self, comm: Communicator, start_time: float, save_interval: float) -> None:
        """Schedule the first save or, in any other group than the master's, the first send."""
        self.next_save_time = start_time + save_interval / (1 if comm.is_job_master else _SENDS_PER_SAVE)
        self.booster: Booster | None = None  # It is that of the current fit, and None during a round.
        self.last_state: TrainingState | None = None  # It is the resumed state, or the last finished fit's.
        self.fit_name = ""
        self.has_added_round = False  # Rounds of earlier runs do not count.


class CheckpointCallback(Callback):
    """Saves periodically, and saves and raises `Stopped` after a signal or at the time limit.

    All ranks call each method, and only the master accesses the files. If groups of ranks run separate fits,
    their leaders send their states to the master, and a rank that catches a signal notifies the leaders.
    Groups of threads all have the leader 0, and leave their states for the master's thread to encode.

    Attributes:
        store: The job's checkpoint file.
        saved_fits: The resumed states of the groups other than the master's, by fit name.
    """

    def __init__(self, config: Config, comm: Communicator, job_kind: JobKind = TRAIN_JOB) -> None:
        """Start timing `run.time_limit` and `run.checkpoint_every`. `comm` has all the job's ranks."""
        self.store = CheckpointStore(config, job_kind)
        self.saved_fits: dict[str, TrainingState] = {}
        self._run_settings = config.run
        self._comm = comm
        time_limit = config.run.time_limit
        self._deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
        self._save_interval = config.run.checkpoint_every
        self._group = _GroupState(comm, time.monotonic(), self._save_interval)
        self._caught_signals: list[int] = []
        self._stop_reason = 0  # It is the number of a signal that this rank has forwarded or received.
        self._group_stop_reason = 0  # It is the reason for which a group has stopped on this rank.
        self._leaders: Sequence[int] = [_MASTER_RANK]  # It has the first rank of each group.
        # These are states of groups other than the master's, by fit name. They no longer change.
        self._unsent_fits: dict[str, TrainingState] = {}
        self._has_warned = False
        comm.set_time_limit(time_limit)

    @contextmanager
    def supervise_job(self) -> Iterator[None]:
        """Catch signals during the block. Save the last round if it fails, or else delete the checkpoint."""
        # Polling starts first, so that the watchdog also sees a signal that was pending since start-up.
        with (
            self._comm.poll_while_idle(self.poll_job),
            catch_stop_signals(self._comm.is_master) as self._caught_signals,
        ):
            try:
                yield
            except MpigbdtError as error:
                if self._comm.is_master and not isinstance(error, Stopped):
                    with suppress(MpigbdtError):
                        if self._write_latest_state():
                            log_message(f"Saved the last round to {self.store.path}.")
                raise
            if self._comm.is_master:
                self.store.delete_files()

    def load_state(
        self, requested_model: Model, continued_state: TrainingState | None = None
    ) -> TrainingState | None:
        """Return the state from which `requested_model` resumes, or else None. This is collective.

        It is that of the checkpoint, or the master's `continued_state` if that has more rounds.
        """
        store = self.store
        saved_state = store.read_state(requested_model) if self._comm.is_master else None
        if continued_state and (not saved_state or saved_state.model.rounds < continued_state.model.rounds):
            saved_state = continued_state
            log_message(f"Continuing the finished model after round {saved_state.model.rounds}.")
        elif saved_state:
            log_message(f"Resuming from {store.path} after round {saved_state.model.rounds}.")
        saved_state, store.path, store.finished_results, store.is_fit_finished, documents = (
            self._comm.broadcast(
                (
                    saved_state,
                    store.path,
                    store.finished_results,
                    store.is_fit_finished,
                    store.group_fit_documents,
                )
            )
        )
        self._deadline = time.monotonic() + min(self._comm.allgather(self._deadline - time.monotonic()))
        self._save_interval = self._comm.broadcast(self._save_interval)
        if saved_state is None:
            return None
        self._log_kept_learning_rate(saved_state.model, requested_model)
        for fit_name, document in documents.items():
            group_state = decode_document(document, str(store.path), requested_model)
            self.saved_fits[fit_name] = merge_saved_state(group_state, requested_model)
        self._group.last_state = merge_saved_state(saved_state, requested_model)
        return self._group.last_state

    def _log_kept_learning_rate(self, saved_model: Model, requested_model: Model) -> None:
        """Log that an automatic learning rate is kept, if `model.rounds` has changed since it was chosen."""
        old_rounds = get_requested_settings(saved_model)["rounds"]
        new_request = get_requested_settings(requested_model)
        if old_rounds != new_request["rounds"] and new_request["learning_rate"] == "auto":
            log_for_job(
                self._comm,
                f"Keeping learning_rate {saved_model.settings.learning_rate:g}, which was chosen before "
                f"model.rounds changed from {old_rounds} to {new_request['rounds']}.",
            )

    @contextmanager
    def run_groups(self, leaders: Sequence[int]) -> Iterator[None]:
        """Run a block in which the groups, whose first ranks are `leaders`, train independently.

        If any group has stopped, save the fits of all groups and raise `Stopped`. This is collective.
        """
        self._leaders = leaders
        if self._stop_reason:  # It was forwarded before the groups had leaders.
            self._comm.send_message(self._stop_reason, leaders)
        with self._comm.propagate_errors(is_idle=True):
            yield
        if stop_reason := max(self._comm.allgather(self._group_stop_reason)):
            with self._comm.propagate_errors():  # The end of this block delivers the messages.
                self._send_fits()
            self._save_and_stop(stop_reason, self._comm)
        self._leaders = [_MASTER_RANK]

    @contextmanager
    def run_group(self) -> Iterator[None]:
        """Run the tasks of the calling thread's group, inside `run_groups`, until they end or must stop."""
        try:
            yield
        except _GroupStopped as stop:
            self._group_stop_reason = stop.args[0]
        if self._is_sender:
            self.finish_fit()  # An idle leader then sends its last fit only once.

    def begin_fit(self, fit_name: str) -> None:
        """Record that the calling thread's group starts the task `fit_name`, inside `run_group`."""
        if self._is_sender:
            self.finish_fit()
        self._group.fit_name = fit_name

    def finish_fit(self) -> None:
        """Free the last fit's memory, once its result is in `store.finished_results` or the job's state."""
        if self._group.booster:
            self._group.last_state = self._group.booster.get_state()
            self._group.booster = None
            if self._is_sender:
                self._unsent_fits[self._group.fit_name] = self._group.last_state
        if not self._is_sender:
            self.store.is_fit_finished = True

    def discard_fits(self, fit_names: Iterable[str]) -> None:
        """Drop the saved states of the tasks `fit_names`, whose results all ranks now have."""
        self._receive_messages()
        self._unsent_fits.clear()
        if not self._comm.is_master:
            self._group.booster = None
        for fit_name in fit_names:
            self.saved_fits.pop(fit_name, None)
            self.store.group_fit_documents.pop(fit_name, None)

    def before_round(self, booster: Booster) -> None:
        """Mark that there is no consistent state to save until the round ends."""
        # The early stopping callback comes first, so this is not reached once a fit has ended.
        self._group.booster = None
        self._group.last_state = None

    def after_round(self, booster: Booster) -> None:
        """Save if that is due, and stop if that is requested. This is collective over the fit's ranks."""
        self._group.booster = booster
        if not self._is_sender:
            self.store.is_fit_finished = False
        self._group.has_added_round = True
        self._stop_if_requested(booster)

    def after_pilot_round(self, booster: Booster) -> None:
        """Act as after a round, if the job has a state to save. This is collective over the fit's ranks."""
        # The pilot fits of a new job count as part of its loading. The ranks must agree on that, because
        # a rank whose group had no trial has not added a round.
        has_state = self._group.has_added_round or self._group.last_state is not None
        if booster.comm.allreduce(np.array([has_state], np.int64), "max")[0]:
            self._stop_if_requested(booster)

    def _stop_if_requested(self, booster: Booster) -> None:
        """Stop if any rank of the fit knows of a signal or is past the deadline. This is collective.

        The time limit lets every run add at least one round.
        """
        self.poll_job()
        is_past_deadline = self._group.has_added_round and time.monotonic() >= self._deadline
        local_reason = self._stop_reason or (_TIME_LIMIT_REASON if is_past_deadline else 0)
        if stop_reason := int(booster.comm.allreduce(np.array([local_reason]), "max")[0]):
            if len(self._leaders) > 1:
                raise _GroupStopped(stop_reason)
            self._save_and_stop(stop_reason, booster.comm)

    @property
    def _is_sender(self) -> bool:
        """Whether the calling thread leads a group other than the master's."""
        return self._comm.rank in self._leaders[1:] and not self._comm.is_job_master

    def poll_job(self) -> None:
        """Forward a caught signal, and save or send the fits if that is due. This is not collective."""
        self._receive_messages()
        if self._caught_signals and not self._stop_reason:
            self._stop_reason = self._caught_signals[0]
            self._comm.send_message(self._stop_reason, self._leaders)
        if time.monotonic() < self._group.next_save_time:
            return
        if self._comm.is_job_master:
            self._save_and_reschedule()
        else:
            self._send_fits()
            self._group.next_save_time = time.monotonic() + self._save_interval / _SENDS_PER_SAVE

    def _send_fits(self) -> None:
        """Send the group's current and unsent states to the master, if this rank leads another group."""
        if not self._is_sender:
            return
        if booster := self._group.booster:
            state = booster.get_state()
            model = replace(state.model, history=deepcopy(booster.history))  # Later rounds append to it.
            self._unsent_fits[self._group.fit_name] = state.with_model(model)
        if not self._comm.is_master and (documents := self._encode_unsent_fits()):
            self._comm.send_message(documents, [_MASTER_RANK])

    def _encode_unsent_fits(self) -> dict[str, Any]:
        """Remove the unsent states, to which other threads may be adding, and return their documents."""
        return {name: encode_document(self._unsent_fits.pop(name)) for name in list(self._unsent_fits)}

    def _receive_messages(self) -> None:
        """Record the group states and stop reasons that have arrived, without blocking."""
        for message in self._comm.receive_messages():
            if isinstance(message, dict):
                self.store.group_fit_documents |= message
            else:
                self._stop_reason = message

    def _write_latest_state(self) -> TrainingState | None:
        """Write the master's latest state to the checkpoint and return it, or None if there is none."""
        self._receive_messages()
        self.store.group_fit_documents |= self._encode_unsent_fits()
        state = self._group.booster.get_state() if self._group.booster else self._group.last_state
        if state:
            self.store.write_state(state)
        return state

    def _save_and_stop(self, stop_reason: int, comm: Communicator) -> NoReturn:
        """Write the checkpoint on the master, and raise `Stopped` on all ranks. This is collective."""
        with comm.propagate_errors():  # Otherwise a failed save would end the other ranks with status 75.
            state = self._write_latest_state() if comm.is_master else None
        round_count, path = comm.broadcast((state and state.model.rounds, self.store.path))
        cause = "run.time_limit" if stop_reason == _TIME_LIMIT_REASON else signal.Signals(stop_reason).name
        raise Stopped(
            f"Stopped by {cause} after round {round_count}. Run the same command again to resume from {path}."
        )

    def _save_and_reschedule(self) -> None:
        """Write the periodic checkpoint, and schedule the next. A failure is only logged, and only once."""
        start_time = time.monotonic()
        try:
            self._write_latest_state()
        except MpigbdtError as error:
            if not self._has_warned:
                log_message(
                    f"warning: {error}. Training continues, and each later checkpoint will retry the write."
                )
            self._has_warned = True
        end_time = time.monotonic()
        interval = self._run_settings.checkpoint_every
        if "checkpoint_every" not in self._run_settings.model_fields_set:
            adaptive_interval = (end_time - start_time) * _MIN_INTERVAL_PER_SAVE_DURATION
            interval = max(interval, min(adaptive_interval, _MAX_ADAPTIVE_INTERVAL_SECONDS))
        self._group.next_save_time = end_time + interval
