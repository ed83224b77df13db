"""The base class of table sources, which match column names and read this rank's rows in chunks."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mpigbdt.compiled.types import Array
from mpigbdt.config import ReadSettings
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS, NumberedNames
from mpigbdt.dataset.schema import Schema
from mpigbdt.errors import InputError
from mpigbdt.io.cells.chunk import Chunk
from mpigbdt.io.cells.dates import detect_day_first
from mpigbdt.io.formats.base import ColumnRequest, DataFile
from mpigbdt.io.sources.column_matching import map_column_indices
from mpigbdt.messages import format_name_list, format_suggestion
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool

# For fewer names than this, searching a sparse file's names is faster than indexing all of them.
_MIN_NAME_COUNT_FOR_INDEX = 100


class TableSource(ABC):
    """One table whose rows are distributed over the ranks. Constructing a subclass is collective."""

    # The constructor of each subclass sets these attributes.
    files: Sequence[DataFile]
    names: Sequence[str]
    index_names: list[str]  # The columns that hold a stored row index.
    sparse_names: Sequence[str]  # The columns in `Chunk.sparse_rows`; empty unless every chunk has them.
    row_count: int  # The total over all ranks.
    entry_count: int  # The total of sparse entries over all ranks.
    local_rows: range  # The rows that this rank reads.

    def __init__(
        self, name: str, settings: ReadSettings, schema: Schema | None, comm: Communicator, pool: ThreadPool
    ) -> None:
        """`name` identifies the table in messages. Column names are matched to those of any `schema`."""
        self.name = name
        self.roles: dict[str, str] = {}  # The columns to which the file format assigns a role.
        self.borrowed_columns: dict[
            str, Array
        ] = {}  # The local rows of float columns that are already in memory.
        self.checks_totals = False  # Whether to check for a spreadsheet's total rows.
        self.sampled_rows: Array | None = None  # The result of `draw_row_sample`, for a training table.
        self._comm = comm
        self._pool = pool
        self._configured_day_first = settings.day_first
        self._training_column_names = schema.columns if schema else ()
        self._cached_file: DataFile | None = None
        self._cached_column_indices: dict[str, int] = {}

    @property
    def row_capacity(self) -> int:
        """The approximate number of rows that this rank stores."""
        return len(self.local_rows if self.sampled_rows is None else self.sampled_rows)

    @abstractmethod
    def read_chunks(self, names: Collection[str], text_names: Collection[str]) -> Iterator[Chunk]:
        """Yield this rank's rows of the columns `names`, in order.

        The columns in `text_names` are read as text, which preserves every digit and the formatting.
        """

    @abstractmethod
    def _infer_day_first(self, name: str) -> bool | None:
        """Return whether the first unambiguous date in column `name` has the day first, or None."""

    def prepare_columns(self, names: Collection[str]) -> None:  # noqa: B027
        """Let the ranks divide any work that `read_chunks` would repeat for the columns `names`.

        This is collective, and may keep this rank's rows of those columns in memory.
        """

    def find_day_first(self, name: str) -> bool | None:
        """Return whether the dates in column `name` have the day first, or None if that is unknown.

        `data.day_first` takes precedence over the column's values. This method is not collective.
        """
        if self._configured_day_first is not None:
            return self._configured_day_first
        return self._infer_day_first(name)

    def format_description(self) -> str:
        """Return the table's name and the format in which it was read, for messages."""
        return f"{self.name} ({self.files[0].format_description})"

    def has_column(self, name: str) -> bool:
        """Return whether every file has the column `name`."""
        return all(self._find_column_indices(file, [name]) for file in self.files)

    def require_columns(self, names: Collection[str], reason: str) -> None:
        """Raise `InputError` if a file lacks one of the columns `names`.

        `reason` completes the message "... has no column 'x', which ...".
        """
        for file in self.files:
            column_indices = self._find_column_indices(file, names)
            if absent_names := [name for name in names if name not in column_indices]:
                suggestion = format_suggestion(absent_names[0], get_explicit_names(file.names) - set(names))
                hint = suggestion or f" (read as {file.format_description})"
                raise InputError(
                    f"{file.path} has no column {format_name_list(absent_names)}, which {reason}{hint}"
                )

    def _make_request(
        self, file: DataFile, names: Collection[str], text_names: Collection[str]
    ) -> ColumnRequest:
        """Return the request that reads the columns `names` from `file`, and `text_names` as text."""
        return ColumnRequest(self._find_column_indices(file, names), frozenset(text_names))

    def _find_column_indices(self, file: DataFile, names: Collection[str]) -> dict[str, int]:
        """Return the column index in `file` of each of `names` that it has."""
        if file.sparse_names and (
            len(names) < _MIN_NAME_COUNT_FOR_INDEX or isinstance(file.names, NumberedNames)
        ):
            return {name: file.names.index(name) for name in names if name in file.names}
        if file is not self._cached_file:  # A wide file is queried once for every few columns.
            self._cached_column_indices = map_column_indices(file.names, self._training_column_names)
            self._cached_file = file
        column_indices = self._cached_column_indices
        return {name: column_indices[name] for name in names if name in column_indices}

    def _split_rows_evenly(self, rank: int) -> range:
        """Return the row range of `rank` if all rows are divided evenly among the ranks."""
        rank_count = self._comm.size
        return range(self.row_count * rank // rank_count, self.row_count * (rank + 1) // rank_count)


def scan_day_first(chunks: Iterator[Chunk], name: str) -> bool | None:
    """Return whether the first unambiguous date in column `name` of `chunks` has the day first, or None."""
    return detect_day_first(token for chunk in chunks for token in chunk.cells[name].to_text().tokens)


def get_explicit_names(names: Sequence[str]) -> set[str]:
    """Return a file's column `names` without the numbered ones of a wide table, which all files share."""
    return {*names.leading_names, *names.trailing_names} if isinstance(names, NumberedNames) else set(names)


def validate_column_names(file: DataFile) -> None:
    """Raise `InputError` if `file` has too many columns or a duplicate column name."""
    if len(file.names) > MAX_NAMED_COLUMNS:
        raise InputError(
            f"{file.path} has {len(file.names):,} columns, more than the limit of {MAX_NAMED_COLUMNS:,}; "
            "use LibSVM"
        )
    if duplicate_names := [name for name, count in Counter(file.names).items() if count > 1]:
        raise InputError(f"{file.path} has two columns named {duplicate_names[0]!r}; rename one")
