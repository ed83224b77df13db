"""The data files that a command applies a model to."""

from collections.abc import Iterator, Sequence
from functools import partial

from mpigbdt.dataset.table import Table
from mpigbdt.io.formats.base import DataFile
from mpigbdt.io.formats.detect import open_file
from mpigbdt.io.loading import build_dialect_hints
from mpigbdt.io.paths import expand_patterns
from mpigbdt.io.sources.files import FileSource
from mpigbdt.io.summary import format_row_summary
from mpigbdt.io.table_reader import TableReader
from mpigbdt.jobs.config_loading import parse_read_settings
from mpigbdt.model.migrations import has_epoch_relative_years
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_once_for_job
from mpigbdt.parallel.launch import resolve_thread_count
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.progress import Progress


class InputFiles:
    """Data files that are read one batch at a time, with the rows divided over the ranks of `comm`.

    `overrides` are `data.key=value` settings for parsing them, and `threads` is the size of `pool`.
    """

    def __init__(
        self, paths: list[str], overrides: Sequence[str], threads: int | None, comm: Communicator
    ) -> None:
        self.paths = paths
        self._settings = parse_read_settings(overrides)
        self.comm = comm
        self.pool = ThreadPool(resolve_thread_count(threads, comm))

    def open_first_file(self, model: Model) -> DataFile:
        """Return the first file, with its column names but without scanning its rows. This is collective."""
        shard = self.comm.broadcast(expand_patterns(self.paths)[0] if self.comm.is_master else None)
        assert shard
        return open_file(shard, self._settings, build_dialect_hints(model.schema))

    def open_source(self, model: Model) -> FileSource:
        """Scan the files, and match their columns to those of `model`. This is collective."""
        hints = build_dialect_hints(model.schema)
        return FileSource(self.paths, self._settings, hints, model.schema, self.comm, self.pool)

    def has_targets(self, model: Model) -> bool:
        """Return whether the files have all target columns of `model`. This is collective."""
        return all(map(self.open_source(model).has_column, model.schema.targets))

    def read_batches(
        self,
        model: Model,
        *,
        with_labels: bool = False,
        passthrough_names: Sequence[str] = (),
        source: FileSource | None = None,
    ) -> Iterator[Table]:
        """Yield this rank's rows, parsed for `model`, with the columns in `passthrough_names` as text.

        `source` is the result of `open_source`, if the caller already has it.
        This is collective. The ranks synchronize at each batch, so an error on one stops all at once.
        """
        comm = self.comm
        source = source or self.open_source(model)
        reader = TableReader(
            source,
            model.schema,
            self._settings,
            comm,
            objective=model.settings.objective if with_labels else None,
            keep=passthrough_names,
            from_1970=partial(has_epoch_relative_years, model),
        )
        local_batches = iter(reader)
        total_row_count = 0
        with Progress("Predicting", source.row_count, comm.is_master) as progress:
            while True:
                batch = next(local_batches, None)
                batch_row_count = comm.allreduce_sum(len(batch) if batch else 0)
                if not batch_row_count:
                    break
                if batch:
                    yield batch
                total_row_count += batch_row_count
                progress.update(total_row_count, "rows")
        log_lines = [f"warning: {warning}" for warning in reader.finish()]
        if with_labels:
            log_lines += format_row_summary(
                "Data", source, reader.row_filter.gather_counts(source.name, comm)
            )
        for line in log_lines:
            log_once_for_job(comm, line)
