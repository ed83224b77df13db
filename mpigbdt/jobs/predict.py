"""The `predict` job: write predictions for data files as one table, in the order of the input."""

import math
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Table, count_rows, take_rows
from mpigbdt.errors import InputError, MpigbdtError
from mpigbdt.files import check_writable, write_atomically
from mpigbdt.io.typed_columns import TypedColumn, open_typed_columns
from mpigbdt.io.writers import LeadingColumn, OutputText, Writer, is_parquet_output, make_writer
from mpigbdt.jobs.input_files import InputFiles
from mpigbdt.model.model import SERIAL_POOL, Model
from mpigbdt.objectives.survival import compute_survival_curves
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job

# The limit is for all threads together. Contributions can have far more columns than their input batch.
_MAX_CHUNK_CELLS = 1_000_000
_MIN_CHUNK_ROWS = 64


@dataclass(frozen=True)
class PredictionColumns:
    """The columns that `predict` writes. By default they are the predictions."""

    model: Model
    raw: bool = False
    contributions: bool = False
    keep: Sequence[str] = ()  # The input columns to copy to the output.
    times: Sequence[float] = ()  # The times at which to add the probability of survival.
    leaves: bool = False

    def __post_init__(self) -> None:
        """Reject an invalid `times` or `leaves` before any row is read."""
        if self.leaves and (self.raw or self.contributions or self.times):
            raise InputError("--leaves cannot be combined with --raw, --contributions or --at: remove one")
        if self.leaves and not self.model.trees:
            raise InputError("--leaves needs at least one tree, but the model has 0 rounds")
        if self.times and (self.raw or self.contributions):
            other_flag = "--raw" if self.raw else "--contributions"
            raise InputError(
                f"--at {self.times[0]:g} cannot be combined with {other_flag}: remove one of them"
            )
        if self.times:
            compute_survival_curves(self.model.objective, np.empty(0), self.times)

    def get_names(self) -> tuple[list[str], list[str]]:
        """Return the names of the text columns, and those of the numeric columns."""
        model = self.model
        suffixes = [f"_{name}" for name in model.objective.output_names] if model.output_count > 1 else [""]
        text_names: list[str] = []
        numeric_names: list[str] = []
        if self.raw:
            numeric_names += [f"raw{suffix}" for suffix in suffixes]
        if self.contributions:
            term_names = [*model.reported.feature_names, "bias"]
            numeric_names += [name + suffix for suffix in suffixes for name in term_names]
        if self.leaves:
            numeric_names += [f"leaf_{index}" for index in range(len(model.trees))]
        if not numeric_names:
            text_names, numeric_names = model.objective.get_column_names()
        survival_names = [f"survival_{time:.15g}" for time in self.times]
        return [*self.keep, *text_names], numeric_names + survival_names

    def split_batch(self, batch: Table, thread_count: int) -> list[slice]:
        """Divide the rows of `batch` into slices, so that `thread_count` results fit _MAX_CHUNK_CELLS."""
        cells_per_row = len(self.model.trees) if self.leaves else self.model.output_count
        if self.contributions:
            cells_per_row *= len(self.model.reported.expanded.schema.features) + 1
        max_concurrent_rows = max(_MIN_CHUNK_ROWS, _MAX_CHUNK_CELLS // cells_per_row)
        chunk_rows = math.ceil(min(len(batch), max_concurrent_rows) / thread_count)
        return [slice(start, start + chunk_rows) for start in range(0, len(batch), chunk_rows)]

    def compute_chunk(self, batch: Table, rows: slice) -> tuple[list[LeadingColumn], Array]:
        """Return the leading columns and the numeric columns [columns, rows] for `rows` of `batch`."""
        passthrough_columns = [
            OutputText(column.tolist()) if isinstance(column, np.ndarray) else column
            for column in (batch.passthrough_columns[name][rows] for name in self.keep)
        ]
        features = take_rows(batch.columns, rows)
        if self.leaves:
            return passthrough_columns, self.model.compute_leaf_indices(features, SERIAL_POOL).T
        offset = None if batch.labels.offset is None else batch.labels.offset[rows]
        if not self.raw and not self.contributions:
            scores = self.model.compute_raw_scores(features, offset, SERIAL_POOL)
            label_columns, numeric_columns = self.from_scores(scores)
            return passthrough_columns + label_columns, numeric_columns
        results = []
        if self.raw:
            results.append(self.model.compute_raw_scores(features, offset, SERIAL_POOL))
        if self.contributions:
            shap_values = self.model.compute_shap_values(features, offset, SERIAL_POOL)
            results.append(shap_values.reshape(-1, count_rows(features)))
        return passthrough_columns, np.concatenate(results)

    def from_scores(self, scores: Array) -> tuple[list[OutputText], Array]:
        """Convert raw `scores` [outputs, rows] to any label columns, and numeric columns [columns, rows]."""
        objective = self.model.objective
        numeric_columns = objective.apply_inverse_link(scores).reshape(scores.shape[1], -1).T
        if self.times:
            survival_columns = compute_survival_curves(objective, scores[0], self.times).T
            numeric_columns = np.concatenate([numeric_columns, survival_columns])
        label_columns = [
            OutputText(list(classes), codes) for classes, codes in objective.predict_label_columns(scores)
        ]
        return label_columns, numeric_columns


def write_predictions(
    columns: PredictionColumns, input_files: InputFiles, output_path: Path | None, verbatim: bool
) -> None:
    """Predict the rows of `input_files`, and write `columns` to `output_path`, or to stdout if it is None.

    This is collective: each rank predicts its local rows, and the master writes them all.
    `verbatim` disables the escaping of CSV text that a spreadsheet would run as a formula.
    """
    comm = input_files.comm
    text_names, numeric_names = _deduplicate_names(columns, comm)
    is_parquet = is_parquet_output(output_path)
    if output_path and comm.is_master:
        check_writable(output_path)
    source = input_files.open_source(columns.model)
    typed_columns = open_typed_columns(source, columns.keep if is_parquet else ())
    stored_types = {
        output_name: typed_columns[name].data_type
        for name, output_name in zip(columns.keep, text_names, strict=False)
        if name in typed_columns
    }
    integer_names = numeric_names if columns.leaves else ()
    writer = make_writer(output_path, text_names, numeric_names, verbatim, integer_names, stored_types)
    untyped_names = [name for name in columns.keep if name not in typed_columns]
    batches = input_files.read_batches(columns.model, passthrough_names=untyped_names, source=source)
    batches = _add_typed_columns(batches, typed_columns)
    local_chunks = _encode_local_chunks(columns, batches, writer, input_files.pool.size)
    if comm.is_master:
        # Computing a chunk first means that not even a header is written if the input is unreadable.
        first_chunks = list(islice(local_chunks, 1))
        chunks = chain(first_chunks, local_chunks, _receive_chunks(comm))
        if output_path:
            with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
                writer.write(file, chunks)
        else:
            writer.write(sys.stdout.buffer, chunks)
    else:
        _send_chunks(local_chunks, comm)
    if any(comm.allgather(writer.has_escaped_formula)):
        log_for_job(
            comm,
            "Text that a spreadsheet would run as a formula was given a leading apostrophe. "
            "--verbatim, or a .parquet output, keeps it unchanged.",
        )


def _add_typed_columns(batches: Iterator[Table], typed_columns: Mapping[str, TypedColumn]) -> Iterator[Table]:
    """Yield each of `batches` with its rows of `typed_columns` among its passthrough columns."""
    for batch in batches:
        for name, column in typed_columns.items():
            batch.passthrough_columns[name] = column.read_rows(len(batch))
        yield batch


def _encode_local_chunks(
    columns: PredictionColumns, batches: Iterator[Table], writer: Writer, thread_count: int
) -> Iterator[Any]:
    """Yield this rank's encoded results in order. Worker threads compute them while this thread does I/O."""

    def encode_task(task: tuple[Table, slice]) -> Any:
        """Compute and encode the output for one slice of a batch."""
        return writer.encode_chunk(*columns.compute_chunk(*task))

    tasks = ((batch, rows) for batch in batches for rows in columns.split_batch(batch, thread_count))
    if thread_count == 1:
        yield from map(encode_task, tasks)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(encode_task, tasks, buffersize=2 * thread_count)


def _deduplicate_names(columns: PredictionColumns, comm: Communicator) -> tuple[list[str], list[str]]:
    """Return `columns.get_names()` with `_` appended to duplicates. A result keeps its name over an input."""
    text_names, numeric_names = columns.get_names()
    names = text_names + numeric_names
    passthrough_count = len(columns.keep)
    used_names = set()
    for index in chain(range(passthrough_count, len(names)), range(passthrough_count)):
        original_name = names[index]
        while names[index] in used_names:
            names[index] += "_"
        if names[index] != original_name:
            log_for_job(
                comm, f"Two output columns are named {original_name!r}, so one becomes {names[index]!r}."
            )
        used_names.add(names[index])
    return names[: len(text_names)], names[len(text_names) :]


def _receive_chunks(comm: Communicator) -> Iterator[Any]:
    """On the master, yield the chunks that the other ranks pass to `_send_chunks`, in rank order."""
    chunk_count = sum(comm.allgather(0))
    for _ in range(chunk_count):
        yield pickle.loads(b"".join(comm.alltoall([b""] * comm.size)))


def _send_chunks(chunks: Iterator[Any], comm: Communicator) -> None:
    """Spool this rank's `chunks` to a local temporary file, and send them to the master in rank order."""
    with tempfile.TemporaryFile() as spool:
        try:
            chunk_sizes = [spool.write(pickle.dumps(chunk)) for chunk in chunks]
            spool.seek(0)
        except OSError as error:
            raise MpigbdtError(
                f"cannot write temporary predictions to {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to another directory"
            ) from None
        for rank, chunk_count in enumerate(comm.allgather(len(chunk_sizes))):
            for chunk_index in range(chunk_count):
                message = spool.read(chunk_sizes[chunk_index]) if rank == comm.rank else b""
                comm.alltoall([message] + [b""] * (comm.size - 1))
