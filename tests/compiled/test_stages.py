"""A process that would wait for a kernel compiles its stages, and the ranks choose the right variant."""

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt.jobs import precompile, train
from mpigbdt.tree import grower
from tests.support import launch

PROGRAM = """
import sys
import numpy as np
from mpigbdt.compiled import cache
from mpigbdt.compiled.kernel import helper, kernel
from mpigbdt.compiled.types import FeatureValues

@helper
def square(value):
    return value * value

@helper
def first_stage(values: FeatureValues) -> float:
    return square(values[0])

@helper
def last_stage(values: FeatureValues) -> float:
    return square(values[1]) + 1

@kernel
def run_stages(values: FeatureValues) -> float:
    return first_stage(values) - last_stage(values)

if sys.argv[1] == "waiting":
    with cache.acquire_lock(cache.find_writable_directory(), "__main__", True):
        run_stages.compile_in_stages([np.float64])
    print(len(first_stage.dispatcher.signatures), len(last_stage.dispatcher.signatures))
else:
    for path in cache.find_writable_directory().glob("__main__.first_stage*"):
        path.write_bytes(b"damaged")
    run_stages.compile_in_stages([np.float64])
    hit_counts = [sum(stage.dispatcher.stats.cache_hits.values()) for stage in (first_stage, last_stage)]
    print(*hit_counts, run_stages(np.array([5.0, 2.0])))
"""


@pytest.mark.slow
def test_kernel_links_the_stages_of_another_process(tmp_path):
    path = tmp_path / "program.py"
    path.write_text(PROGRAM)
    environment = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert launch.run_python(path, "waiting", env=environment).stdout == "1 1\n"
    assert launch.run_python(path, "compiling", env=environment).stdout == "0 1 20.0\n"


@pytest.mark.parametrize("method", ["exact", "hist"])
@pytest.mark.parametrize(("distinct_count", "kind"), [(255, float), (256, float), (255, str), (256, str)])
def test_predicted_code_type_is_the_actual_one(monkeypatch, method, distinct_count, kind):
    dtypes = []
    create_grower = grower.TreeGrower.__init__

    def record_dtype(self, dataset, *arguments):
        dtypes.append(dataset.columns.dense.codes.dtype)
        create_grower(self, dataset, *arguments)

    monkeypatch.setattr(grower.TreeGrower, "__init__", record_dtype)
    monkeypatch.setattr(
        train,
        "compile_fit_kernels",
        lambda *arguments: dtypes.append(precompile._predict_code_dtype(*arguments)),
    )
    values = np.arange(6 * distinct_count) % distinct_count
    frame = pd.DataFrame({"x": values if kind is float else [f"c{value}" for value in values]})
    data = {"train": frame.assign(y=np.sin(np.arange(len(frame)))), "target": "y"}
    mpigbdt.train({"data": data, "model": {"rounds": 1, "method": method}, "output": False})
    assert dtypes[0] == dtypes[1]
