"""Writes Arrow, NumPy, HDF5 and ROOT files with those formats' libraries."""

import awkward
import h5py
import numpy as np
import pyarrow as pa
import uproot


def to_record_array(columns):
    """Return the dict `columns` as a NumPy record array."""
    return np.rec.fromarrays([*columns.values()], names=[*columns])


def write_arrow(path, table, open_writer=pa.ipc.new_file, compression=None):
    """Write `table` in Arrow's IPC format, in batches of 30 rows."""
    table = pa.table(table)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with open_writer(str(path), table.schema, options=options) as file:
        file.write_table(table, max_chunksize=30)


def write_hdf5(path, datasets):
    """Write `datasets`, a dict from name to values, in that order. Arrays are compressed."""
    with h5py.File(path, "w", track_order=True) as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression="gzip" if np.ndim(values) else None)


def write_npy(path, array):
    """Write `array` in the .npy format, without adding a suffix to `path`."""
    with path.open("wb") as file:
        np.save(file, array)


def write_npz(path, arrays, save=np.savez_compressed):
    """Write the dict `arrays` with the function `save`, without adding a suffix to `path`."""
    with path.open("wb") as file:
        save(file, **arrays)


def write_root(path, trees, method_name="mktree"):
    """Write `trees`, a dict from name to columns. `method_name` is uproot's `mktree` or `mkrntuple`."""
    with uproot.recreate(path) as file:
        for name, columns in trees.items():
            array = awkward.Array(columns)  # From a dict, an RNTuple would get its fields in sorted order.
            data = {key: array[key] for key in columns} if method_name == "mktree" else array
            getattr(file, method_name)(name, data)
