"""Lets all ranks of a job share the compilation of its kernels, for which all but one would wait."""

import numpy as np

from mpigbdt.compiled.kernel import compile_kernels, find_missing_kernels
from mpigbdt.dataset.bin_edges import MAX_SINGLE_VALUE_BINS
from mpigbdt.dataset.sizing import choose_storage
from mpigbdt.dataset.sparse import count_entries
from mpigbdt.dataset.table import SparseRows, Table
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.tree.loop import grow_tree

# Every fit needs most of the kernels of these modules.
_FIT_MODULES = (
    "mpigbdt.dataset.bin_edges",
    "mpigbdt.dataset.blocks",
    "mpigbdt.dataset.dense",
    "mpigbdt.parallel.barrier",
    "mpigbdt.parallel.sums",
    "mpigbdt.tree.assemble",
    "mpigbdt.tree.fixed_point",
    "mpigbdt.tree.leaves",
)
_SAMPLE_ROW_COUNT = 2_000
_MAX_SAMPLED_COLUMNS = 64


def compile_fit_kernels(train_table: Table, model: Model, comm: Communicator) -> None:
    """If the cache lacks the tree kernel for `train_table`, compile a fit's kernels. This is collective.

    A table that may get sparse columns is left to compile on first use, since its types are not yet known.
    """
    if comm.size == 1 or _may_have_sparse_columns(train_table, model, comm):
        return
    variants = (_predict_code_dtype(train_table, model, comm), None)
    if find_missing_kernels([grow_tree.__module__], variants):
        grow_tree.compile_in_stages(variants)
        module_names = [*_FIT_MODULES, type(model.objective).__module__, grow_tree.__module__]
        compile_kernels(find_missing_kernels(module_names, variants))


def _may_have_sparse_columns(table: Table, model: Model, comm: Communicator) -> bool:
    """Return whether binning may store some features of `table` sparsely. This is collective."""
    if isinstance(table.columns, SparseRows):
        return True
    entry_counts = comm.allreduce(count_entries(table.columns))
    row_count = comm.allreduce_sum(len(table))
    _, sparse_features = choose_storage(entry_counts, row_count, model.schema.get_category_counts(), 1, False)
    return len(sparse_features) > 0


def _predict_code_dtype(table: Table, model: Model, comm: Communicator) -> type:
    """Return the type that the dense columns' codes will have, judged by a sample. This is collective."""
    assert isinstance(table.columns, list)
    bin_counts = list(model.schema.get_category_counts().values())
    if model.settings.method == "exact" or model.settings.max_bins > MAX_SINGLE_VALUE_BINS:
        rows = slice(None, None, 1 + len(table) * comm.size // _SAMPLE_ROW_COUNT)
        columns = table.columns[:: 1 + len(table.columns) // _MAX_SAMPLED_COLUMNS]
        samples = zip(*comm.allgather([column[rows] for column in columns]), strict=True)
        bin_counts += [len(np.unique(np.concatenate(parts))) for parts in samples]
    return np.uint16 if max(bin_counts, default=0) > MAX_SINGLE_VALUE_BINS else np.uint8
