"""A job bins and sorts each column once, however many trials and folds it fits."""

import importlib
import pkgutil
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import mpigbdt
from mpigbdt import dataset
from tests.support.training_job import run_in_process

FEATURE_COUNT = 3
SORT_FUNCTION = "_compute_sort_keys"
PER_JOB_FUNCTIONS = ("build_dataset", "find_bin_edges")
PER_COLUMN_FUNCTIONS = ("map_to_codes", SORT_FUNCTION)


@pytest.fixture
def call_counts(monkeypatch):
    """The number of calls of these functions of dataset/, through every module that has imported them."""
    counts = Counter()
    importlib.import_module("mpigbdt.jobs.cv")
    dataset_modules = [
        importlib.import_module(module_info.name)
        for module_info in pkgutil.iter_modules(dataset.__path__, "mpigbdt.dataset.")
    ]
    for name in (*PER_JOB_FUNCTIONS, *PER_COLUMN_FUNCTIONS):
        [function] = {vars(module)[name] for module in dataset_modules if name in vars(module)}

        def count_call(*arguments, _name=name, _function=function, **options):
            counts[_name] += 1
            return _function(*arguments, **options)

        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("mpigbdt.") and vars(module).get(name) is function:
                monkeypatch.setattr(module, name, count_call)
    return counts


@pytest.mark.parametrize(("command", "trial_count"), [(["train"], 7), (["cv", "--folds", "2"], 14)])
def test_each_column_is_binned_and_sorted_once(command, trial_count, call_counts, tmp_path, capsys):
    values = np.random.default_rng(0).normal(size=(1200, FEATURE_COUNT + 1))
    table = pd.DataFrame(values[:, 1:]).add_prefix("x").assign(y=values[:, 0] + values[:, 1])
    table.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "job.yaml").write_text("{data: {train: rows.csv, target: y}, model: {derive: none}}")
    run_in_process(*command, tmp_path / "job.yaml")
    assert capsys.readouterr().err.count("Tried ") == trial_count
    expected = dict.fromkeys(PER_JOB_FUNCTIONS, 1) | dict.fromkeys(PER_COLUMN_FUNCTIONS, FEATURE_COUNT)
    assert call_counts == expected


def test_fit_with_derived_features_bins_only_those(call_counts):
    columns = np.random.default_rng(0).normal(size=(FEATURE_COUNT + 1, 1200))
    data = {"train": dict(zip("abcy", columns, strict=True)), "target": "y"}
    mpigbdt.cv({"data": data, "model": {"rounds": 2, "derive": "pairs"}, "output": False}, folds=2)
    assert call_counts["build_dataset"] == 1
    assert call_counts[SORT_FUNCTION] == FEATURE_COUNT + 2 * 9  # Each fold derives nine features.
