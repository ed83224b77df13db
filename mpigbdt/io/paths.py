"""Expansion of paths, globs and shard directories into files, and detection of files that change."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from mpigbdt.errors import InputError
from mpigbdt.files import get_file_stamp
from mpigbdt.parallel.communicator import Communicator

# Spark, Hadoop and Dask write these files next to their shards.
_METADATA_FILE_NAME = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*")
_SHARD_PATH = re.compile(r"(?:[^/=]+=[^/]*/)+[^/]+|part[-._][^/]+")
# In these table formats a transaction log lists the current files and rows. Keys are globs in the root.
_TRANSACTIONAL_TABLE_MARKERS = {
    "_delta_log": "a Delta Lake table",
    "metadata/*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "snapshot/snapshot-*": "a Paimon table",
    "_spark_metadata": "the output of a Spark stream",
}
# LightGBM and XGBoost read side files with these suffixes next to a data file.
_SIDE_FILE_ROLES = {".query": "group", ".group": "group", ".weight": "weight", ".init": "offset"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Shard(NamedTuple):
    """One file of a table."""

    path: str
    partition_values: dict[str, str]  # The columns that only its directory names hold, as in year=2024/.


class FileChangeDetector:
    """Detects files that are rewritten, replaced or deleted after its construction, which is collective."""

    def __init__(self, paths: list[str], comm: Communicator) -> None:
        # Each host may have its own copy of the files, so the first rank of each host reads their stamps.
        host_names = comm.allgather(os.uname().nodename)
        first_host_rank = host_names.index(host_names[comm.rank])
        local_stamps = {path: get_file_stamp(Path(path)) for path in paths if comm.rank == first_host_rank}
        self._stamps = comm.allgather(local_stamps)[first_host_rank]

    @contextmanager
    def check_unchanged(self, paths: list[str]) -> Iterator[None]:
        """On exit, raise `InputError` if the mtime, inode or size of any of `paths` changed.

        That error replaces any error raised in the block, since the change is its likely cause.
        """
        try:
            yield
        finally:
            for path in paths:
                if get_file_stamp(Path(path)) != self._stamps[path]:
                    raise InputError(f"{path} changed while it was being read; retry when it is complete")


def expand_patterns(patterns: Sequence[str]) -> list[Shard]:
    """Return the files that `patterns` (paths, globs or shard directories) denote, in reading order.

    The patterns keep their order, and the files of each pattern are in natural order.
    """
    shards = []
    for pattern in map(os.fspath, patterns):
        if os.path.isdir(pattern):
            shards += _list_directory_shards(pattern)
        elif os.path.exists(pattern):
            shards.append(Shard(pattern, {}))
        elif paths := _expand_glob(pattern):
            shards += [Shard(path, {}) for path in paths]
        else:
            is_glob = glob.escape(pattern) != pattern
            raise InputError(f"no file matches {pattern}" if is_glob else f"{pattern}: no such file")
    if len(shards) > 1:  # The shell may have expanded a glob into these paths.
        _reject_transactional_tables([shard.path for shard in shards])
    return shards


def find_side_files(path: str) -> dict[str, str]:
    """Return the existing side files of `path`, such as `path`.query and `path`.weight, by role."""
    stems = (re.sub(r"\.(gz|zst|bz2)$", "", path), path)
    return {
        role: stem + suffix
        for stem in stems
        for suffix, role in _SIDE_FILE_ROLES.items()
        if os.path.isfile(stem + suffix)
    }


def _expand_glob(pattern: str) -> list[str]:
    """Return the files that match `pattern` in natural order, without side files and metadata files."""
    paths = {path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path)}
    _reject_transactional_tables(paths)
    if any(path.endswith(tuple(_SIDE_FILE_ROLES)) for path in paths):
        paths -= {side_path for path in paths for side_path in find_side_files(path).values()}
    data_paths = (path for path in paths if not _METADATA_FILE_NAME.fullmatch(Path(path).name))
    return sorted(data_paths, key=_make_natural_sort_key)


def _make_natural_sort_key(path: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares runs of digits by value, so that part.2 precedes part.10."""
    segments = re.split("([0-9]+)", path)
    return [int(segment) if index % 2 else segment for index, segment in enumerate(segments)], path


def _reject_transactional_tables(paths: Iterable[str]) -> None:
    """Raise `InputError` if a Parquet file among `paths` is inside a table that has a transaction log."""
    parents = {Path(path).parent for path in paths if path.endswith(".parquet")}
    ancestors = {ancestor for parent in map(Path.resolve, parents) for ancestor in (parent, *parent.parents)}
    for directory in sorted(ancestors):
        for marker, description in _TRANSACTIONAL_TABLE_MARKERS.items():
            if any(directory.glob(marker)):
                raise InputError(
                    f"{directory} is {description}, whose files may hold deleted or uncommitted rows; "
                    "export a snapshot of it as plain Parquet, to a directory outside it"
                )


def _list_directory_shards(directory: str) -> list[Shard]:
    """Return the shards of a `directory` that was written as one table.

    A file that is not named like a shard raises `InputError`, since it may be a test set.
    """
    shards = []
    for path in _expand_glob(os.path.join(glob.escape(directory), "**")):
        relative_path = os.path.relpath(path, directory)
        if not _SHARD_PATH.fullmatch(relative_path):
            raise InputError(
                f"{directory} is a directory that holds {relative_path}, which is not named like a shard; "
                f"select the files with a glob such as {os.path.join(directory, '*.parquet')}"
            )
        partitions = (
            name.replace(_NULL_PARTITION, "").split("=", 1) for name in relative_path.split("/")[:-1]
        )
        shards.append(Shard(path, {unquote(key): unquote(value) for key, value in partitions}))
    if not shards:
        raise InputError(f"{directory} is a directory with no data files")
    return shards
