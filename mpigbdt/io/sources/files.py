"""A table in one or more files: opens them, matches their columns, and divides their rows among ranks."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain

import pyarrow as pa

from mpigbdt.config import ReadSettings
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, NumberedNames
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Chunk
from mpigbdt.io.formats.base import DataFile, TextFile
from mpigbdt.io.formats.delimited import DelimitedFile
from mpigbdt.io.formats.detect import open_file
from mpigbdt.io.formats.dialect import DialectHints
from mpigbdt.io.formats.hdf5_storage import flush_open_files
from mpigbdt.io.formats.libsvm import LibsvmFile, assign_libsvm_column_names
from mpigbdt.io.paths import FileChangeDetector, Shard, expand_patterns, find_side_files
from mpigbdt.io.sources.base import TableSource, get_explicit_names, scan_day_first, validate_column_names
from mpigbdt.io.sources.column_matching import assign_names_by_position, is_matched_by_position
from mpigbdt.messages import format_count, format_name_list
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.threads import ThreadPool

# A rank's part of a text file begins at a block boundary.
_MAX_BLOCK_BYTES = 2**18
_MIN_BLOCKS_PER_WORKER = 16


class FileSource(TableSource):
    """The table in the files that match `patterns`. Constructing it is collective.

    With a `schema`, the files' columns are matched to that model's, and otherwise to the first file's.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        settings: ReadSettings,
        hints: DialectHints,
        schema: Schema | None,
        comm: Communicator,
        pool: ThreadPool,
    ) -> None:
        shards = comm.broadcast(expand_patterns(patterns) if comm.is_master else [])
        paths = [shard.path for shard in shards]
        name = f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else paths[0]
        super().__init__(name, settings, schema, comm, pool)

        flush_open_files(paths)
        self._change_detector = FileChangeDetector(paths, comm)
        with self._change_detector.check_unchanged(paths[comm.rank :: comm.size]):
            files = self._open_files(shards, settings, hints, has_schema=schema is not None)
            self._index_text_files([file for file in files if isinstance(file, TextFile)])
        self.files = [file for file in files if file.row_count or file.names]
        if not self.files:
            raise InputError(f"{self.name} is empty")
        self._match_columns(schema, settings)

        self.names = self.files[0].names
        self.index_names = self.files[0].index_names
        self.roles = {role: name for file in self.files for role, name in file.roles.items()}
        self.row_count = sum(file.row_count for file in self.files)
        self.local_rows = self._split_rows_evenly(comm.rank)
        is_delimited = all(isinstance(file, DelimitedFile) for file in self.files)
        self.checks_totals = is_delimited and settings.totals == "refuse"  # Only spreadsheets add total rows.
        if is_delimited and (side_files := find_side_files(self.files[0].path)):
            side_paths = ", ".join(side_files.values())
            log_for_job(comm, f"Left unread: {side_paths}. Only LibSVM files take side files.")
        if empty_row_count := sum(file.trailing_empty_row_count for file in self.files):
            log_for_job(comm, f"Skipped {format_count(empty_row_count, 'empty row')} at the end of {name}.")

    def _open_files(
        self, shards: list[Shard], settings: ReadSettings, hints: DialectHints, has_schema: bool
    ) -> list[DataFile]:
        """Open all `shards` in parallel. This is collective.

        Without a schema, `data.columns` and the first file's header help to detect the other headers.
        """
        if settings.columns and not has_schema:
            hints = DialectHints(frozenset(map(str.strip, settings.columns)))
        [first_file] = self._map_over_ranks(lambda shard: open_file(shard, settings, hints), shards[:1])
        if first_file.has_names and first_file.names and not has_schema:
            hints = DialectHints(frozenset(first_file.names))
        return [
            first_file,
            *self._map_over_ranks(lambda shard: open_file(shard, settings, hints), shards[1:]),
        ]

    def _map_over_ranks[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Apply `function` to `items`, divided among all ranks and threads. This is collective.

        Every rank gets all results, in the order of `items`.
        """
        comm = self._comm
        start = (len(items) * comm.rank + comm.size - 1) // comm.size
        stop = (len(items) * (comm.rank + 1) + comm.size - 1) // comm.size
        return list(chain.from_iterable(comm.allgather(self._pool.map(function, items[start:stop]))))

    def _index_text_files(self, files: list[TextFile]) -> None:
        """Count and locate the rows of `files`. This is collective; each worker scans one byte range."""
        worker_count = self._comm.size * self._pool.size
        bytes_per_worker = sum(os.path.getsize(file.path) for file in files) // worker_count + 1
        block_bytes = min(bytes_per_worker // _MIN_BLOCKS_PER_WORKER + 1, _MAX_BLOCK_BYTES)
        tasks = [
            (file, byte_range) for file in files for byte_range in file.split_byte_ranges(bytes_per_worker)
        ]
        results = self._map_over_ranks(lambda task: task[0].scan_byte_range(task[1], block_bytes), tasks)
        scans_by_file: dict[TextFile, list[object]] = {file: [] for file in files}
        for (file, _), block_scans in zip(tasks, results, strict=True):
            scans_by_file[file] += block_scans
        for file in files:
            file.index_rows(scans_by_file[file])

    def _match_columns(self, schema: Schema | None, settings: ReadSettings) -> None:
        """Name and validate the columns of all files, and set `sparse_names` and `entry_count`."""
        sparse_files = [file for file in self.files if isinstance(file, LibsvmFile)]
        dense_files = [file for file in self.files if not isinstance(file, LibsvmFile)]
        if sparse_files:
            assign_libsvm_column_names(sparse_files, schema, settings.first_index)
        self.sparse_names = () if dense_files else sparse_files[0].sparse_names
        self.entry_count = sum(file.entry_count for file in sparse_files)
        expected_names = sparse_files[0].names if sparse_files else self._training_column_names
        if dense_files and isinstance(expected_names, NumberedNames):
            raise InputError(
                f"{dense_files[0].path} is not a LibSVM file (read as {dense_files[0].format_description}), "
                f"which a table of more than {MAX_NAMED_COLUMNS:,} columns needs"
            )
        for file in dense_files:
            validate_column_names(file)
        if schema:
            unnamed_files = [file for file in dense_files if is_matched_by_position(file, schema)]
            for line in sorted({assign_names_by_position(file, schema) for file in unnamed_files} - {""}):
                log_for_job(self._comm, line)
        else:
            self._match_columns_to_first_file()

    def _match_columns_to_first_file(self) -> None:
        """Give headerless files the first file's names, and raise `InputError` if any columns differ."""
        first_file = self.files[0]
        for file in self.files:
            if not file.has_names and len(file.names) == len(first_file.names):
                file.names = first_file.names
            elif unmatched_names := get_explicit_names(file.names) ^ get_explicit_names(first_file.names):
                raise InputError(
                    f"{file.path} and {first_file.path} have different columns: "
                    f"only one has {format_name_list(sorted(unmatched_names))}"
                )

    def prepare_columns(self, names: Collection[str]) -> None:
        """Divide the columns `names` of a single file among the ranks for decoding. This is collective."""
        if len(self.files) == 1 < self._comm.size:
            [file] = self.files
            rows_by_rank = list(map(self._split_rows_evenly, range(self._comm.size)))
            with self._change_detector.check_unchanged([file.path]):
                file.distribute_decoding(self._make_request(file, names, ()), rows_by_rank, self._comm)

    def read_chunks(self, names: Collection[str], text_names: Collection[str]) -> Iterator[Chunk]:
        """Yield this rank's rows of the columns `names` in nonempty chunks, with `text_names` as text."""
        return self._read_row_range(self.local_rows, names, text_names)

    def _read_row_range(
        self, rows: range, names: Collection[str], text_names: Collection[str]
    ) -> Iterator[Chunk]:
        """Yield nonempty chunks of `rows`, which are counted over all files."""
        for file, start, stop in self._split_by_file(rows):
            chunks = file.read_chunks(start, stop, self._make_request(file, names, text_names), self._pool)
            while (chunk := self._read_next_chunk(chunks, file.path)) is not None:
                if chunk.row_count:
                    yield chunk

    def _split_by_file(self, rows: range) -> Iterator[tuple[DataFile, int, int]]:
        """Yield each file that holds some of `rows`, with their start and stop in that file."""
        file_offset = 0
        for file in self.files:
            start = max(rows.start - file_offset, 0)
            stop = min(rows.stop - file_offset, file.row_count)
            if start < stop:
                yield file, start, stop
            file_offset += file.row_count

    def read_arrow_types(self, name: str) -> list[pa.DataType | None]:
        """Return the stored type of column `name` in each file with rows, or None. This is collective."""
        self.require_columns([name], "was to be kept")
        files = [file for file in self.files if file.row_count] or self.files
        tasks = [(file, self._find_column_indices(file, [name])[name]) for file in files]
        return self._map_over_ranks(lambda task: task[0].read_arrow_type(task[1]), tasks)

    def read_arrow_column(self, name: str) -> Iterator[pa.Array]:
        """Yield this rank's rows of column `name`, which every file must store with a type."""
        for file, start, stop in self._split_by_file(self.local_rows):
            yield from file.read_arrow_column(self._find_column_indices(file, [name])[name], start, stop)

    def _read_next_chunk(self, chunks: Iterator[Chunk], path: str) -> Chunk | None:
        """Return the next of `chunks` or None, and raise `InputError` if the file at `path` has changed."""
        with self._change_detector.check_unchanged([path]):
            return next(chunks, None)

    def _infer_day_first(self, name: str) -> bool | None:
        """Return the date order of column `name`, reading from the first row of the whole table."""
        return scan_day_first(self._read_row_range(range(self.row_count), [name], [name]), name)
