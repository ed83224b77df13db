"""Writes small data files and loads them as complete tables, on any number of ranks."""

import itertools
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from mpigbdt.checkpoint.migrations import compute_v1_fingerprint
from mpigbdt.config import ReadSettings
from mpigbdt.dataset.table import SparseRows
from mpigbdt.errors import InputError
from mpigbdt.io.loading import load_training_data, open_source
from mpigbdt.io.table_reader import TableReader
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool


def format_csv(rows, delimiter=",", end="\n"):
    """Return `rows` as unquoted delimited text, with `end` after each line."""
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


def format_csv_with_target(*cells, header="x"):
    """Return CSV text with `cells` in the column `header`, and each row's index as the target `y`."""
    return format_csv([(header, "y"), *((cell, row) for row, cell in enumerate(cells))])


class DataFileFixture:
    """Writes and loads data files. All methods are collective, and return the same result on every rank."""

    def __init__(self, comm, directory):
        """Use the master rank's `directory` on all ranks of `comm`."""
        self.comm = comm
        self.pool = ThreadPool(2)
        self.directory = comm.broadcast(directory)
        self._file_numbers = itertools.count()

    def save(self, content, name=None):
        """Write `content`, which is text, bytes, or an Arrow table for Parquet, and return the path."""
        path = self.directory / (name or f"file{next(self._file_numbers)}")
        if self.comm.is_master and isinstance(content, pa.Table):
            pyarrow.parquet.write_table(content, path, row_group_size=max(len(content) // 3, 1))
        elif self.comm.is_master:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.comm.broadcast(path)

    def load(self, files, target="y", objective="auto", valid=(), model=(), **data):
        """Load `files` for training, and return all ranks' rows with the schema and the summary.

        `files` and `valid` are each a path, a content for `save`, or a list of those. `model` and `data` hold
        settings of those sections. It asserts that a single process with one thread loads the same table.
        """
        data |= {"train": self._to_paths(files), "valid": valid and self._to_paths(valid), "target": target}
        config = load_config({"data": data, "model": {"objective": objective, **dict(model)}})
        with self.comm.propagate_errors():
            dataset = load_training_data(config, self.comm, self.pool)
        table = self._gather_table(dataset.train, dataset.schema)
        table.schema = dataset.schema
        table.objective = dataset.objective
        table.is_sparse = isinstance(dataset.train.columns, SparseRows)
        table.former_fingerprint = partial(
            compute_v1_fingerprint, dataset.train, dataset.schema, self.comm, self.pool
        )
        table.summary_lines = "\n".join(dataset.summary_lines)
        table.features = {feature.name: feature for feature in dataset.schema.features}
        table.identity = _get_identity(dataset)
        table.valid = self._gather_table(dataset.valid, dataset.schema) if valid else None
        if self.comm.is_master and self.comm.size > 1:
            serial_dataset = load_training_data(config, Communicator(), ThreadPool())
            assert table.identity == _get_identity(serial_dataset)
        return table

    def read_for_model(self, schema, files, labelled=False, keep=(), **settings):
        """Read `files` as the input of a model with `schema`, and return each column as a list, by name.

        The result also has `offset` if there is one, `target` with `labelled`, and `kept NAME` for each name
        in `keep`. `settings` are those of `ReadSettings`.
        """
        paths = self._to_paths(files)
        read_settings = ReadSettings(**settings)
        objective = "auto" if labelled else None
        with self.comm.propagate_errors():
            source = open_source(paths, schema, read_settings, self.comm, self.pool)
            reader = TableReader(source, schema, read_settings, self.comm, objective=objective, keep=keep)
            local_batches = list(reader)
        feature_names = [feature.name for feature in schema.features]
        columns = {}
        for batch in itertools.chain(*self.comm.allgather(local_batches)):
            batch_columns = dict(zip(feature_names, to_dense(batch.columns), strict=True))
            batch_columns |= {f"kept {name}": cells for name, cells in batch.passthrough_columns.items()}
            batch_columns["offset"] = batch.labels.offset
            batch_columns["target"] = batch.labels.target if labelled else None
            for name, values in batch_columns.items():
                if values is not None:
                    columns.setdefault(name, []).extend(replace_nan_with_none(values.tolist()))
        return columns

    def _to_paths(self, files):
        """Return the path of each of `files` as a string, saving those that are contents."""
        files = files if isinstance(files, list) else [files]
        return [str(file if isinstance(file, Path) else self.save(file)) for file in files]

    def _gather_column(self, local_values):
        """Return all ranks' `local_values` as one list, or None if they are None."""
        return None if local_values is None else np.concatenate(self.comm.allgather(local_values)).tolist()

    def _gather_table(self, table, schema):
        """Return a namespace with all ranks' features in `columns`, and each label and metadata column."""
        features = zip(schema.features, to_dense(table.columns), strict=True)
        metadata = vars(table.labels) | {
            "row_ids": table.row_ids,
            "split_by": table.split_by,
            "time": table.time,
        }
        return SimpleNamespace(
            columns={
                feature.name: replace_nan_with_none(self._gather_column(column))
                for feature, column in features
            },
            **{name: self._gather_column(column) for name, column in metadata.items()},
        )


def _get_identity(dataset):
    """Return the schema and the fingerprints of `dataset`, which are equal for equal tables."""
    return dataset.schema, dataset.fingerprint, dataset.valid_fingerprint


def to_dense(features):
    """Return `features`, which are dense columns or `SparseRows`, as dense columns."""
    return features.to_dense() if isinstance(features, SparseRows) else features


def replace_nan_with_none(values):
    """Return `values` as a list with None for NaN, so that equal lists compare equal."""
    return [value if value == value else None for value in values]


def raises_input_error(*phrases):
    """Return a context that expects an InputError whose message contains `phrases` in this order."""
    return pytest.raises(InputError, match=".*".join(map(re.escape, phrases)))
