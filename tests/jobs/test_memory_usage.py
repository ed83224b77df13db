"""The resident memory of a training process."""

import sys
import weakref
from pathlib import Path

import pytest

import mpigbdt
from mpigbdt.dataset import binned
from tests.support import launch

SCRIPT = r"""
import pathlib, re
import numpy as np
from tests.support.array_training import fit_model

def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

rng = np.random.default_rng(0)
x = np.column_stack([rng.integers(50_000, size=30_000), rng.random(30_000)])
y = x[:, 0] % 2 + rng.normal(size=len(x))
options = {"levels": {0: 50_000}, "rounds": 1, "max_depth": 0}
fit_model(x[:100], y[:100], **options)  # This loads the kernels.
initial_peak_bytes = read_peak_bytes()
[tree] = fit_model(x, y, **options).trees
print(read_peak_bytes() - initial_peak_bytes, len(tree.left), len(tree.categories))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_deep_tree_on_many_levels_has_no_bitmap_for_each_node():
    run = launch.run_python("-c", SCRIPT)
    assert run.returncode == 0, run.stderr
    added_bytes, node_count, categorical_split_count = map(int, run.stdout.split())
    assert categorical_split_count > 0
    assert added_bytes < node_count * (50_000 / 8) / 2


def test_raw_columns_are_freed_during_binning(monkeypatch):
    column_references = []
    detach_dense_columns = binned._detach_dense_columns
    make_blocks = binned.make_blocks

    def record_columns(table, feature_indices):
        column_references.extend(map(weakref.ref, table.columns))
        return detach_dense_columns(table, feature_indices)

    def assert_freed_and_make_blocks(*arguments):
        assert len(column_references) > 1 and not any(
            reference() is not None for reference in column_references
        )
        return make_blocks(*arguments)

    monkeypatch.setattr(binned, "_detach_dense_columns", record_columns)
    monkeypatch.setattr(binned, "make_blocks", assert_freed_and_make_blocks)
    data = {"train": str(Path(__file__).parents[2] / "configs/data/homes.csv"), "target": "price"}
    assert mpigbdt.train({"data": data, "model": {"rounds": 1}, "output": False}).rounds == 1
