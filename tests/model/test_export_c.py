"""The C export, compiled and called from Python, C++ and Fortran."""

import ctypes
import dataclasses
import json
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import mpigbdt
from mpigbdt.dataset.schema import Feature
from mpigbdt.errors import InputError, MpigbdtError
from mpigbdt.model.export.c_source import to_identifier
from mpigbdt.selection.mixing import mix_models
from tests.support.launch import ROOT
from tests.support.random_models import (
    OBJECTIVES,
    make_random_model,
    make_random_rows,
    with_derived_features,
    with_roles,
)

STRICT_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
NATIVE_FLAG = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
NUMERIC_FEATURES = (Feature("a"), Feature("b"))
FORTRAN_PROGRAM = """
program main
  use, intrinsic :: iso_c_binding, only: c_double, c_size_t
  use NAME_module, only: &
    predict => NAME_predict, &
    predict_raw => NAME_predict_raw, &
    input_count => NAME_input_count, &
    output_count => NAME_output_count, &
    score_count => NAME_score_count
  implicit none
  real(c_double) :: features(input_count, 20), predictions(output_count, 20), scores(score_count, 20)
  open (10, file="input.bin", access="stream")
  read (10) features
  call predict(features, 20_c_size_t, predictions)
  call predict_raw(features, 20_c_size_t, scores)
  open (11, file="output.bin", access="stream")
  write (11) predictions, scores
end program
"""


def run_compiler(compiler, *arguments, cwd):
    """Run `compiler`, and assert that it succeeds silently. Skip the test if it is not installed."""
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    process = subprocess.run([compiler, *arguments], cwd=cwd, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, ""), process.stderr


def compile_export(directory, compiler="gcc", flags=("-O0",), stem="model"):
    """Compile an export, and return a function of (matrix, function name, output width) that calls it."""
    arguments = [*STRICT_FLAGS, *flags, "-shared", "-fPIC", f"./{stem}.c", "-o", "library.so", "-lm"]
    run_compiler(compiler, *arguments, cwd=directory)
    library = ctypes.CDLL(directory / "library.so")

    def call_function(matrix, function_name, width):
        output = np.full((len(matrix), width), np.nan)
        library[function_name](matrix.ctypes, ctypes.c_size_t(len(matrix)), output.ctypes)
        return output

    return call_function


def assert_same_bits(model, table, directory, compiler="gcc", flags=("-O0",), **options):
    """Assert that the export of `model` gives the raw scores and predictions of `model.predict`."""
    model.export(directory / "model.c", format="c")
    call_function = compile_export(directory, compiler, flags)
    matrix = model.matrix(table, format="c", **options)
    for function_name, is_raw in (("model_predict_raw", True), ("model_predict", False)):
        expected = model.predict(table, raw=is_raw, **options).reshape(len(matrix), -1)
        actual = call_function(matrix, function_name, expected.shape[1])
        np.testing.assert_array_equal(actual.view(np.int64), expected.copy().view(np.int64))
    return call_function


def make_rows_with_dates(model, row_count):
    """Return random rows for a model of `with_derived_features`, with dates from 1653 to 2286."""
    rows = make_random_rows(row_count, features=model.schema.features)
    seconds = np.random.default_rng(0).uniform(-1e10, 1e10, row_count)
    rows[::2, 5] = seconds[::2]
    rows[::4, 5] = seconds[::4] // 86_400 * 86_400
    return rows


@pytest.mark.parametrize(
    "model_options",
    [
        *({"objective": name} for name in OBJECTIVES),
        {"leaves": 2000, "is_chain": True, "rounds": 2},
        {"objective": "softmax", "rounds": 100, "features": NUMERIC_FEATURES},
    ],
    ids=lambda model_options: str(model_options)[:50],
)
def test_every_objective_gives_the_same_bits(model_options, tmp_path):
    model = make_random_model(**model_options)
    assert_same_bits(model, make_random_rows(300, features=model.schema.features), tmp_path, codes=True)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "flags", [["-O0"], ["-O2"], ["-O3", NATIVE_FLAG, "-ffp-contract=fast"]], ids=" ".join
)
def test_compiler_options_change_no_bit(compiler, flags, tmp_path):
    model = with_roles(
        with_derived_features(make_random_model(objective="poisson")), offset="o", exposure="e"
    )
    rng = np.random.default_rng(0)
    options = {"offset": rng.normal(size=3000), "exposure": np.exp(rng.normal(size=3000) * 3), "codes": True}
    options["exposure"][:3] = [5e-324, 1, np.sqrt(0.5)]
    assert_same_bits(model, make_rows_with_dates(model, 3000), tmp_path, compiler, flags, **options)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "model_options",
    [
        {"rounds": 0, "objective": "logistic"},
        {"leaves": 1, "objective": "softmax", "features": NUMERIC_FEATURES[:1]},
    ],
    ids=["no trees", "no splits"],
)
def test_empty_tables_compile_without_warnings(compiler, model_options, tmp_path):
    model = make_random_model(**model_options)
    rows = make_random_rows(3, features=model.schema.features)
    assert_same_bits(model, rows, tmp_path, compiler, ["-O2"], codes=True)


@pytest.mark.parametrize("name", ["quantiles", "derived_features", "shared_trees", "several_targets"])
def test_trained_models_give_the_same_bits(name, tmp_path):
    model = mpigbdt.load(ROOT / "tests/checkpoint/version2" / f"{name}.model.json")
    assert_same_bits(model, make_random_rows(300, features=model.schema.features), tmp_path, codes=True)


def test_crossing_quantiles_are_sorted(tmp_path):
    model = make_random_model(objective="quantile", rounds=12)
    settings = model.settings.model_copy(update={"alpha": [0.1, 0.4, 0.6, 0.9], "multi_output": "separate"})
    model = dataclasses.replace(model, settings=settings, base_score=(0.0,) * 4)
    assert_same_bits(model, make_random_rows(300), tmp_path, codes=True)


def test_the_first_class_may_be_positive(tmp_path):
    model = make_random_model(objective="exponential")
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, positive=0))
    assert_same_bits(model, make_random_rows(50), tmp_path, codes=True)


def test_a_tuned_mix_gives_the_same_bits(tmp_path):
    first, second = (with_derived_features(make_random_model(seed), seed) for seed in range(2))
    model = mix_models([first, second], [5 / 12, 7 / 12])
    assert_same_bits(model, make_rows_with_dates(model, 300), tmp_path, codes=True)


def test_a_wide_model_takes_the_used_columns(tmp_path):
    rows = scipy.sparse.random_array((100, 200_000), density=1e-4, rng=0, format="lil")
    rows[:50, 150_000] = 1
    regressor = mpigbdt.Regressor(rounds=3, min_samples_leaf=1, threads=1).fit(rows.tocsr(), np.arange(100.0))
    assert regressor.model_.schema.is_wide
    assert_same_bits(regressor.model_, rows.tocsr(), tmp_path)


def test_invalid_codes_are_missing_and_threads_may_share_the_model(tmp_path):
    model = with_derived_features(make_random_model())
    rows = make_rows_with_dates(model, 2000)
    call_function = assert_same_bits(model, rows, tmp_path, codes=True)
    rows[:, [2, 4, 6]] = np.random.default_rng(0).choice([-1, -0.0, 0.5, 1, 3, 150, 1e30, np.inf], (2000, 3))
    with ThreadPoolExecutor(4) as executor:
        for scores in executor.map(lambda _: call_function(rows, "model_predict_raw", 1), range(4)):
            np.testing.assert_array_equal(scores[:, 0], model.predict(rows, raw=True, codes=True))


def test_the_offset_and_exposure_are_the_last_columns(tmp_path):
    model = with_roles(
        make_random_model(objective="poisson", features=NUMERIC_FEATURES), exposure="e", offset="o"
    )
    table = pd.DataFrame({"e": ["0.5", "2"], "o": [-1, 3], "b": [0.1, 0.2], "a": [7, 8]})
    assert model.matrix(table, format="c").tolist() == [[7, 0.1, -1, 0.5], [8, 0.2, 3, 2]]
    assert_same_bits(model, table, tmp_path)
    assert json.loads((tmp_path / "model.c.codes.json").read_text())["features"] == ["a", "b", "o", "e"]
    with pytest.raises(InputError, match="an exposure must be above 0"):
        model.matrix(table.assign(e=0), format="c")

    model.export(tmp_path / "model.c", format="c", without_offset=True)
    assert "MODEL_INPUT_COUNT 2\n" in (tmp_path / "model.h").read_text()
    assert model.matrix(table[["a", "b"]], format="c", without_offset=True).shape == (2, 2)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_names_and_levels_stay_text(compiler, tmp_path):
    texts = (
        "*/ int x = ; /*",
        "/*/",
        "??/",
        "a???/\n#error",
        "end\\",
        "价格\u202e\0",
        "$name %s",
        "x" * 9000,
    )
    features = (*map(Feature, texts), Feature("c", "categorical", texts))
    model = make_random_model(objective="logistic", features=features)
    model = dataclasses.replace(model, schema=dataclasses.replace(model.schema, classes=texts[:2]))
    assert_same_bits(model, make_random_rows(20, features=features), tmp_path, compiler, codes=True)
    quoted_name = (tmp_path / "model.h").read_text(encoding="ascii").split(" 0  ")[1].splitlines()[0]
    assert json.loads(quoted_name) == texts[0]


@pytest.mark.parametrize(
    ("stem", "expected_name"),
    [("int", "int"), ('2 "é".v-1', "model_2_____v_1"), ("_x", "model__x"), ("long" * 40, None)],
    ids=["keyword", "symbols", "underscore", "long"],
)
def test_fortran_calls_the_export_of_any_file_name(stem, expected_name, tmp_path):
    name = expected_name or to_identifier(stem)
    assert name != to_identifier(f"{stem}2")
    model = make_random_model(objective="logistic")
    rows = make_random_rows(20)
    model.export(tmp_path / f"{stem}.c", format="c")
    model.matrix(rows, format="c", codes=True).tofile(tmp_path / "input.bin")
    (tmp_path / "main.f90").write_text(FORTRAN_PROGRAM.replace("NAME", name))
    run_compiler("gcc", *STRICT_FLAGS, "-c", f"{stem}.c", "-o", "model.o", cwd=tmp_path)
    sources = [f"{stem}_module.f90", "main.f90", "model.o"]
    run_compiler("gfortran", "-std=f2003", "-Wall", "-Wextra", *sources, "-o", "main", cwd=tmp_path)
    subprocess.run([tmp_path / "main"], cwd=tmp_path, check=True, timeout=60)
    expected = np.append(model.predict(rows, codes=True), model.predict(rows, raw=True, codes=True))
    np.testing.assert_array_equal(np.fromfile(tmp_path / "output.bin"), expected)


def test_two_exports_link_into_one_cpp_program(tmp_path):
    for stem in ("first", "second"):
        make_random_model().export(tmp_path / f"{stem}.c", format="c")
    (tmp_path / "main.cpp").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main() { first_predict(0, 0, 0); second_predict(0, 0, 0); return FIRST_OUTPUT_COUNT - 1; }\n"
    )
    run_compiler("gcc", "-c", "first.c", "second.c", cwd=tmp_path)
    run_compiler("g++", "-Wall", "main.cpp", "first.o", "second.o", "-o", "main", cwd=tmp_path)
    subprocess.run([tmp_path / "main"], check=True, timeout=60)


def test_fast_math_is_a_compile_error(tmp_path):
    make_random_model().export(tmp_path / "model.c", format="c")
    with pytest.raises(AssertionError, match="Compile this file without -ffast-math"):
        compile_export(tmp_path, flags=["-ffast-math"])


def test_a_failure_leaves_existing_files_untouched(tmp_path, monkeypatch):
    make_random_model().export(tmp_path / "model.c", format="c")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert {path.name for path in original_contents} == {
        "model.c",
        "model.h",
        "model_module.f90",
        "model.c.codes.json",
    }
    other_model = make_random_model(features=NUMERIC_FEATURES)
    with pytest.raises(InputError, match="is the name of the header"):
        other_model.export(tmp_path / "model.h", format="c")

    sync_count = 0

    def fail_on_fourth_sync(descriptor):
        nonlocal sync_count
        sync_count += 1
        if sync_count == 4:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_fourth_sync)
    with pytest.raises(MpigbdtError, match="No space left"):
        other_model.export(tmp_path / "model.c", format="c")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents
