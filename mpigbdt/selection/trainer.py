"""Trains one model on the ranks of a job, some of which may be idle."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from mpigbdt.boosting.booster import Callback
from mpigbdt.boosting.state import TrainingState
from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.dataset.binned import JobDataset
from mpigbdt.dataset.holdouts import RowSubset
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.selection.choices import apply_choices
from mpigbdt.selection.fits import FitRunner
from mpigbdt.selection.scheduler import Scheduler

# Every rank already has these fields. The settings may hold a function, which cannot be sent.
_REPLICATED_FIELDS = ("settings", "schema", "initial")


class Trainer:
    """Trains on the working ranks, and returns the model on all ranks."""

    def __init__(
        self,
        dataset: JobDataset,
        valid_fraction: float | None,
        callbacks: Sequence[Callback] = (),
        user_callbacks: Sequence[UserCallback] = (),
        saved_fits: Mapping[str, TrainingState] = {},
        scheduler: Scheduler | None = None,
    ) -> None:
        """Create a `FitRunner` with these arguments, unless this rank is idle."""
        self._dataset = dataset
        self._fit_runner = None
        if dataset.binned:
            self._fit_runner = FitRunner(
                dataset.binned, valid_fraction, callbacks, user_callbacks, saved_fits, scheduler
            )

    def train(self, state: TrainingState, rows: RowSubset) -> Model:
        """Run the remaining fits of `state` on `rows`, and return the finished model. This is collective."""
        comm = self._dataset.comm
        moved_rows = RowSubset(self._dataset.redistribute(rows.train))
        if self._fit_runner and sum(map(len, self._dataset.teams)) == comm.size:
            return self._fit_runner.train_model(state, moved_rows)
        model = state.model
        with comm.propagate_errors(is_idle=not self._fit_runner):
            if self._fit_runner:
                model = self._fit_runner.train_model(state, moved_rows)
        return _broadcast_results(model, comm)


def _broadcast_results(model: Model, comm: Communicator) -> Model:
    """Return `model` with the trees, history and choices of the master's model. This is collective."""
    names = [field.name for field in fields(model) if field.name not in _REPLICATED_FIELDS]
    results = comm.broadcast({name: getattr(model, name) for name in names})
    return apply_choices(replace(model, **results), results["chosen"])
