"""Opens HDF5 files, and detects absent data, for which the HDF5 library would return a fill value."""

import math
import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from mpigbdt.errors import InputError
from mpigbdt.extras import require_library

_CHUNK_CACHE_BYTES = 2**26  # The cache holds a compressed chunk while it is being read.


def open_hdf5(path: str) -> Any:
    """Open an `h5py.File` for reading, even if this process has it open already."""
    require_library("h5py", "hdf5", reason=path)
    import h5py

    # All handles of a file in one process need the same flags, and many cluster file systems have no locks.
    for flags in ({}, {"swmr": True}):
        with suppress(OSError):
            return h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES, **flags)
    return h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES, locking=False)


def flush_open_files(paths: Collection[str]) -> None:
    """Flush those of `paths` that this process has open in h5py, so that reading them changes nothing."""
    if h5py := sys.modules.get("h5py"):
        h5f = h5py.h5f
        identifiers = h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET)
        real_paths = set(map(os.path.realpath, paths)) if identifiers else set()
        for name, identifier in {h5f.get_name(identifier): identifier for identifier in identifiers}.items():
            if os.path.realpath(os.fsdecode(name)) in real_paths:
                h5f.flush(identifier)


def check_links(group: Any, names: Iterable[str], path: str) -> None:
    """Raise an InputError if one of `names` in `group` is a soft or external link without a target."""
    for name in names:
        if group.get(name) is None:
            link = group.get(name, getlink=True)
            target = f"{link.path!r} in {getattr(link, 'filename', 'the same file')}"
            raise InputError(
                f"{path}: {name!r} is a link to {target}, which cannot be opened; "
                "restore the target, or delete the link"
            )


def get_fill_marker(dataset: Any) -> Any:
    """Return the fill value that marks missing elements, or None. Zero and empty text are ordinary values."""
    if dataset.dtype.kind not in "iufS" or (dataset.dtype.metadata and "enum" in dataset.dtype.metadata):
        return None
    return dataset.fillvalue or None


def check_storage(dataset: Any, location: str) -> None:
    """Raise an InputError if some elements of `dataset` have no data, and no fill value marks them."""
    if not is_fully_written(dataset, location) and get_fill_marker(dataset) is None:
        raise make_unwritten_error(location)


def make_unwritten_error(location: str) -> InputError:
    """Return the error for a dataset or variable at `location` that has unmarked, unwritten elements."""
    return InputError(
        f"{location} has elements that were never written, and no fill value other than 0 marks them; "
        "write them, create it with a fill value such as NaN, or list its column in data.ignore"
    )


def is_fully_written(dataset: Any, location: str) -> bool:
    """Return whether all of `dataset` has storage. Raise an InputError for an unreadable virtual source."""
    if dataset.is_virtual:
        mapped_counts = [_check_mapping(dataset, mapping, location) for mapping in dataset.virtual_sources()]
        return bool(sum(mapped_counts) >= dataset.size)
    if dataset.chunks:
        axes = zip(dataset.shape, dataset.chunks, strict=True)
        chunk_counts = (-(-length // chunk_length) for length, chunk_length in axes)
        return bool(dataset.id.get_num_chunks() >= math.prod(chunk_counts))
    if dataset.external:  # These are raw files, past whose end the library reads zeros.
        sizes = (
            min(size, os.path.getsize(name) - offset) if os.path.isfile(name) else size
            for name, offset, size in dataset.external
        )
        return bool(sum(sizes) >= dataset.nbytes)
    return not dataset.size or dataset.id.get_storage_size() > 0


def _check_mapping(dataset: Any, mapping: Any, location: str) -> int:
    """Check the sources of one mapping of a virtual `dataset`, and return how many elements they fill."""
    import h5py

    selection, file_name, dataset_name, source_selection = mapping
    is_regular = selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab()
    starts, strides, counts, blocks = selection.get_regular_hyperslab() if is_regular else [()] * 4
    if h5py.h5s.UNLIMITED in counts + blocks:  # The mapping grows with its sources, and %b numbers them.
        block_count = 1
        if "%b" in file_name + dataset_name:
            axis = counts.index(h5py.h5s.UNLIMITED)
            block_count = len(range(starts[axis], dataset.shape[axis], strides[axis]))
        shapes = [
            _check_source(
                dataset, file_name.replace("%b", index), dataset_name.replace("%b", index), location
            )
            for index in map(str, range(block_count))
        ]
        return sum(map(math.prod, shapes))
    shape = _check_source(dataset, file_name, dataset_name, location)
    mapped_count: int = selection.get_select_npoints()
    if source_selection.get_select_type() == h5py.h5s.SEL_ALL:
        is_source_too_small = math.prod(shape) < mapped_count
    else:
        is_source_too_small = bool(np.any(np.array(source_selection.get_select_bounds()[1]) >= shape))
    if is_source_too_small:
        raise InputError(
            f"{location} is virtual, and its source {dataset_name!r} in {file_name} has fewer elements "
            "than are mapped; restore it"
        )
    return mapped_count


def _check_source(dataset: Any, file_name: str, dataset_name: str, location: str) -> tuple[int, ...]:
    """Return the shape of a source of a virtual `dataset`, or raise an InputError if it lacks data."""
    import h5py

    location = f"{location} is virtual, and its source {dataset_name!r} in {file_name}"
    path = os.fsencode(_find_source_file(dataset, file_name))
    parent = dataset.file.id
    try:  # These are the flags that the HDF5 library itself uses for the source.
        source = h5py.File(h5py.h5f.open(path, parent.get_intent(), parent.get_access_plist()))[dataset_name]
    except OSError, KeyError:
        raise InputError(f"{location} cannot be opened; restore it") from None
    check_storage(source, location)
    marker = get_fill_marker(source)
    needs_mask = marker is not None and marker == marker  # NaN is missing without a mask.
    if needs_mask and marker != get_fill_marker(dataset):
        raise InputError(
            f"{location} has the fill value {marker}, but the virtual dataset has {dataset.fillvalue}; "
            "give both the same fill value"
        )
    return tuple(source.shape)


def _find_source_file(dataset: Any, file_name: str) -> str:
    """Return the path of a virtual dataset's source, in the search order of the HDF5 library."""
    if file_name == ".":
        return str(dataset.file.filename)
    origin = os.path.dirname(dataset.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", origin).split(os.pathsep)
    directories = [
        *filter(None, prefixes),
        origin,
        "",
        os.path.dirname(os.path.realpath(dataset.file.filename)),
    ]
    is_absolute = os.path.isabs(file_name)
    relative_name = os.path.basename(file_name) if is_absolute else file_name
    candidates = [file_name] if is_absolute else []
    candidates += [os.path.join(directory, relative_name) for directory in directories]
    return next(filter(os.path.isfile, candidates), file_name)
