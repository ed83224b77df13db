"""Trains on arrays, without files, on any communicator."""

from dataclasses import replace

import numpy as np

from mpigbdt.boosting.booster import Callback
from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint.codec import decode_state, encode_state
from mpigbdt.config import Config, DataSettings, ModelSettings, RunSettings
from mpigbdt.dataset.placement import colocate_queries
from mpigbdt.dataset.schema import Feature, Schema, format_target_role
from mpigbdt.dataset.table import Labels, Table
from mpigbdt.jobs.binning import bin_tables
from mpigbdt.jobs.train import build_requested_model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection.trainer import Trainer

BASE_SETTINGS = {"rounds": 3, "learning_rate": 0.5, "max_depth": 4, "row_sample": 1.0, "feature_sample": 1.0}


def make_local_table(x, y, comm, **label_arrays):
    """Return this rank's slice of the table with the features `x` [rows, features] and the target `y`."""
    local_rows = np.array_split(np.arange(len(y)), comm.size)[comm.rank]
    labels = Labels(np.asarray(y, float), **label_arrays)
    table = Table([column[local_rows] for column in np.asarray(x).T], labels.take(local_rows), local_rows)
    return colocate_queries(table, comm)


def make_array_schema(feature_count, y, objective_name, level_counts):
    """Return the schema of the features `x0`, `x1`, ..., of which those in `level_counts` are categorical."""
    features = [Feature(f"x{index}") for index in range(feature_count)]
    for index, level_count in level_counts.items():
        features[index] = Feature(
            f"x{index}", "categorical", tuple(f"{level:05}" for level in range(level_count))
        )
    classes = ()
    if objective_name in ("logistic", "exponential", "softmax"):
        classes = tuple(map(str, range(max(2, int(np.nanmax(y)) + 1))))
    schema = Schema(tuple(features), (*(feature.name for feature in features), "y"), {"target": "y"}, classes)
    if np.ndim(y) == 1:
        return schema
    roles = {format_target_role(index): f"y{index}" for index in range(np.shape(y)[1])}
    return replace(schema, roles=roles, classes=(), target_classes=(classes,) * len(roles) if classes else ())


def fit_model(
    x, y, *, comm=None, run=None, data=None, levels=None, valid=None, start=None, after_round=None, **options
):
    """Train on `x` [rows, features] and `y`, which every rank passes in full, and return the model.

    Args:
        run: The config's `run` section.
        data: Additions to the config's `data` section.
        levels: The category count of each categorical feature, by feature index.
        valid: The pair (x, y) of a validation table.
        start: A model that `after_round` has received, from which training resumes.
        after_round: It is called with the checkpoint model after each round.
        options: Model settings, and the label arrays `weight`, `offset`, `group` and `event`.
    """
    comm = comm or Communicator()
    label_arrays = {name: options.pop(name, None) for name in ("weight", "offset", "group", "event")}
    settings = ModelSettings(**{"objective": "squared_error", **BASE_SETTINGS, **options})
    if run and "parallel" in run:  # A layout needs several teams, as on hosts with unequal rank counts.
        run = {"team_size": min(comm.size - 1, 3) or 1} | run
    config = Config(
        data=DataSettings(train=["unused"], target="y", **data or {}),
        model=settings,
        run=RunSettings(**run or {}),
    )
    schema = make_array_schema(np.shape(x)[1], y, settings.objective, levels or {})
    tables = [make_local_table(x, y, comm, **label_arrays)]
    if valid:
        tables.append(make_local_table(*valid, comm))
    if start:
        state = decode_state(start, start)
    else:
        state = TrainingState(build_requested_model(config, schema, settings.objective, tables[0], comm))
    dataset = bin_tables(tables, state.model, config, comm, ThreadPool(config.run.threads or 1))
    trainer = Trainer(
        dataset, config.data.valid_fraction, [_RoundCallback(after_round)] if after_round else []
    )
    return trainer.train(state, dataset.make_full_subset())


class _RoundCallback(Callback):
    """Passes the checkpoint model to `function` after each round."""

    def __init__(self, function):
        self.after_round = lambda booster: function(encode_state(booster.get_state()))


def predict_raw(model, x):
    """Return the model's raw scores for `x` [rows, features], as [rows] or [outputs, rows]."""
    scores = model.compute_raw_scores(list(np.array(np.asarray(x).T, float, order="C")), None, ThreadPool())
    return scores[0] if model.output_count == 1 else scores
