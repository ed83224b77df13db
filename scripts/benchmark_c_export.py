"""Time the compilation of a model's C export, and one row in it beside LightGBM's C API, in CPU seconds."""

import argparse
import ctypes
import dataclasses
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet
from lightgbm.libpath import _LIB as LIGHTGBM_LIBRARY

import mpigbdt
from mpigbdt.compiled.types import Array

ROW_COUNT = 300
REPEAT_COUNT = 5
# These are constants of LightGBM's C API.
PREDICT_RAW_SCORE = 1
DTYPE_FLOAT64 = 1


def measure_row_seconds(predict_row: Callable[[ctypes.c_void_p], object], matrix: Array) -> float:
    """Return the mean CPU seconds of `predict_row` for a pointer to each row of `matrix`."""
    pointers = [ctypes.c_void_p(row.ctypes.data) for row in matrix]
    start_time = time.process_time()
    for pointer in pointers:
        predict_row(pointer)
    return (time.process_time() - start_time) / len(matrix)


def main() -> None:
    """Export the model to both formats, and print the timings."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("table", type=Path, help="a Parquet file with the model's features")
    parser.add_argument("--copies", type=int, default=1, help="repeat the trees, for a larger model")
    arguments = parser.parse_args()
    model = mpigbdt.load(arguments.model)
    model = dataclasses.replace(model, trees=model.trees * arguments.copies)
    table = pyarrow.parquet.read_table(arguments.table)[:ROW_COUNT]
    print(f"{len(model.trees):,} trees, {len(model.forest.left):,} nodes")

    with tempfile.TemporaryDirectory() as directory:
        model.export(Path(directory, "model.c"), "c", without_offset=True)
        model.export(Path(directory, "model.txt"), "lightgbm", without_offset=True)
        command = [os.environ.get("CC", "gcc"), "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"]
        subprocess.run(command, cwd=directory, check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{command[0]} -O2: {usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss // 1024} MB")
        predict_raw = ctypes.CDLL(Path(directory, "model.so")).model_predict_raw
        booster = lightgbm.Booster(model_file=Path(directory, "model.txt"))

    c_matrix = model.matrix(table, "c", without_offset=True)
    lightgbm_matrix = model.matrix(table, "lightgbm")
    config = ctypes.c_void_p()
    options = (PREDICT_RAW_SCORE, 0, -1, DTYPE_FLOAT64, lightgbm_matrix.shape[1], b"num_threads=1")
    LIGHTGBM_LIBRARY.LGBM_BoosterPredictForMatSingleRowFastInit(
        booster._handle, *options, ctypes.byref(config)
    )
    predict_lightgbm = LIGHTGBM_LIBRARY.LGBM_BoosterPredictForMatSingleRowFast
    scores = np.ctypeslib.as_ctypes(np.empty(model.output_count))
    score_count = ctypes.byref(ctypes.c_int64())
    one_row = ctypes.c_size_t(1)
    timings = [
        (
            measure_row_seconds(lambda row: predict_raw(row, one_row, scores), c_matrix),
            measure_row_seconds(
                lambda row: predict_lightgbm(config, row, score_count, scores), lightgbm_matrix
            ),
        )
        for _ in range(REPEAT_COUNT)
    ]
    c_seconds, lightgbm_seconds = map(statistics.median, zip(*timings, strict=True))
    print(
        f"One row: {c_seconds * 1e6:.1f} µs, LightGBM {lightgbm_seconds * 1e6:.1f} µs, "
        f"ratio {c_seconds / lightgbm_seconds:.2f}"
    )


if __name__ == "__main__":
    main()
