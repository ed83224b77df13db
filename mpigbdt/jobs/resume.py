"""Finds the state from which a job starts: its checkpoint, a finished model, or the requested model."""

from collections.abc import Sequence
from dataclasses import replace

from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint import migrations
from mpigbdt.checkpoint.callback import CheckpointCallback
from mpigbdt.checkpoint.compatibility import get_values_hash
from mpigbdt.checkpoint.continuation import build_continued_state
from mpigbdt.config import Config
from mpigbdt.dataset.table import Table
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool


def load_start_state(
    checkpointer: CheckpointCallback | None,
    tables: Sequence[Table],
    requested_model: Model,
    config: Config,
    comm: Communicator,
    pool: ThreadPool,
    finished_model: Model | None = None,
) -> TrainingState:
    """Return the job's saved state, or else a new state for `requested_model`. This is collective.

    `finished_model` is the model that `--continue` extends, on the master only. If the saved trees were
    grown without grouping copies of a row, this also clears `split_by` of the training table in `tables`.
    """
    if checkpointer is None:
        return TrainingState(requested_model)
    # A file of release 0.1 is compared with the hash that release computes for the current data.
    checkpoint_hashes = migrations.read_stored_data_hashes(checkpointer.store.path) if comm.is_master else []
    saved_hashes = [*checkpoint_hashes, finished_model.data_hash] if finished_model else checkpoint_hashes
    v1_hash = requested_model.data_hash
    has_v1_hash = comm.broadcast(any(map(migrations.is_v1_data_hash, saved_hashes)))
    if has_v1_hash and not requested_model.schema.is_wide:
        v1_hash = migrations.compute_v1_data_hash(
            tables, requested_model, config.data.valid_fraction, comm, pool
        )
    compared_model = requested_model
    if v1_hash in checkpoint_hashes:
        compared_model = replace(requested_model, data_hash=v1_hash)

    continued_state = None
    if finished_model:
        if finished_model.data_hash in (v1_hash, requested_model.data_hash):
            finished_model = replace(finished_model, data_hash=compared_model.data_hash)
        continued_state = build_continued_state(
            finished_model, compared_model, checkpointer.store.output_path
        )
    state = checkpointer.load_state(compared_model, continued_state)
    if state is None:
        return TrainingState(requested_model)
    data_hash = requested_model.data_hash
    if migrations.has_ungrouped_duplicates(state.model, requested_model):
        tables[0].split_by = None
        data_hash = get_values_hash(requested_model)
    return state.with_model(replace(state.model, data_hash=data_hash))
