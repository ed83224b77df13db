"""`mpigbdt convert` on files in the style of LightGBM's examples, whose converted jobs must train."""

import json
from pathlib import Path

import numpy as np
import pytest

import mpigbdt
from mpigbdt.cli.main import run_command
from mpigbdt.errors import InputError
from mpigbdt.jobs.config_loading import load_config
from mpigbdt.parallel.communicator import Communicator

ROW_COUNT = 400
QUERY_SIZE = 10
COMMON_LINES = """\
# The settings that all of these jobs share.
task = train
boosting_type = gbdt
metric_freq = 1
is_training_metric = true
data = rows.train   # relative to the working directory
valid_data = "rows.test"
num_trees = 12
num_leaves = 7
bagging_freq = 5
bagging_fraction = 0.8
min_data_in_leaf = 10
min_sum_hessian_in_leaf = 0.5
is_enable_sparse = true
use_two_round_loading = false
is_save_binary_file = false
output_model = trained.txt
local_listen_port = 12400
machine_list_file = mlist.txt
"""


@pytest.fixture
def convert_text(tmp_path, monkeypatch, capsys):
    """Return a function that converts the text of a parameter file to job.yaml, and returns stderr."""
    monkeypatch.chdir(tmp_path)

    def run_convert(text, *options, name="train.conf"):
        Path(name).write_text(text, encoding="utf-8")
        run_command(["convert", name, *options], Communicator())
        captured = capsys.readouterr()
        Path("job.yaml").write_text(captured.out, encoding="utf-8")
        return captured.err

    return run_convert


def write_rows(class_count, is_libsvm):
    """Write rows.train and rows.test without headers, with the label first. `class_count` 0 is a number."""
    rng = np.random.default_rng(1)
    for name in ("rows.train", "rows.test"):
        features = rng.random((ROW_COUNT, 3)).round(3)
        labels = (features[:, 0] * class_count).astype(int).clip(max=class_count - 1)
        rows = zip(labels if class_count else features[:, 0], features, strict=True)
        cell_format = " {}:{}" if is_libsvm else "\t{1}"
        lines = [
            f"{label}" + "".join(cell_format.format(*cell) for cell in enumerate(row, 1))
            for label, row in rows
        ]
        Path(name).write_text("\n".join(lines))
        if is_libsvm:
            Path(f"{name}.query").write_text(f"{QUERY_SIZE}\n" * (ROW_COUNT // QUERY_SIZE))


@pytest.mark.parametrize(
    ("lines", "class_count", "expected_objective"),
    [
        ("objective = regression\nmetric = l2\nlabel_column = 0", 0, "squared_error"),
        ("objective = binary\nmetric = binary_logloss,auc\nfeature_fraction = 0.8", 2, "logistic"),
        ("app = multiclass\nnum_class = 3\nmetric = multi_logloss,auc_mu\nearly_stopping = 9", 3, "softmax"),
        ("objective = lambdarank\nmetric = ndcg\nndcg_eval_at = 1,3,5", 4, "lambdarank"),
        ("objective = binary\ntree_learner = feature\nnum_machines = 2", 2, "logistic"),
    ],
)
def test_lightgbm_config_converts_to_a_job_that_trains(convert_text, lines, class_count, expected_objective):
    write_rows(class_count, expected_objective == "lambdarank")
    assert "warning: bagging_freq=5" in convert_text(COMMON_LINES + lines)
    run_command(["train", "job.yaml", "run.threads=1"], Communicator())
    model = mpigbdt.load("trained.json")
    settings = model.settings
    assert (settings.objective, settings.max_leaves, settings.row_sample) == (expected_objective, 7, 0.8)
    low_score, high_score = model.predict(np.array([[0.1, 0.5, 0.5], [0.9, 0.5, 0.5]]), raw=True)
    assert np.ravel(low_score)[-1] < np.ravel(high_score)[-1]


@pytest.mark.parametrize(
    ("first_lines", "options", "expected_columns"),
    [
        ("a,y,b,c\n1,2,3,4\n", "header = true\nlabel = name:y", ["a", "b", "c"]),
        ("a,b,y,c\n1,2,3,4\n", "header = true\nlabel = 2", ["a", "b", "c"]),
        ("1,2,3,4\n", "", [1, 2, 3]),
        ("1,2,3,4\n", "label = 1", [0, 2, 3]),
        ("1 0:2 1:3 2:4\n", "", ["column_0", "column_1", "column_2"]),
    ],
)
def test_feature_indices_do_not_count_the_label(convert_text, first_lines, options, expected_columns):
    Path("rows").write_text(first_lines)
    convert_text(f"data = rows\n{options}\nmc = 1,-1,0\ninteraction_constraints = [0,1],[2]\ncat_feature = 2")
    config = load_config("job.yaml")
    first_column, second_column, third_column = expected_columns
    assert config.model.monotone == {first_column: 1, second_column: -1}
    assert config.model.interactions == [[first_column, second_column], [third_column]]
    assert config.data.categorical == [third_column]


def test_side_file_of_delimited_text_gets_a_warning(convert_text):
    Path("rows").write_text("1,2\n")
    Path("rows.weight").write_text("1\n")
    assert "rows.weight is not read" in convert_text("data = rows")


def test_paths_beside_a_file_in_another_directory_are_found(convert_text):
    Path("example").mkdir()
    Path("example/rows").write_text("1,2\n")
    convert_text("data = rows\noutput_model = old.json", name="example/train.conf")
    config = load_config("job.yaml")
    assert config.data.train == [str(Path("example/rows").absolute())]
    assert config.output == Path("old.mpigbdt.json")


@pytest.mark.parametrize("name", ["a: b", "# c", "007", "12", "null", "x\noutput: y", "[z]", "*", "é\x85'\""])
def test_user_text_stays_text(convert_text, name):
    params = {"data": f"{name}.csv", "label": f"name:{name}", "mc": {name: 1}, "forced_splits": name}
    convert_text(json.dumps(params), "--errors", "warn", name="params.json")
    config = load_config("job.yaml")
    assert (config.data.train, config.data.target) == ([f"{name}.csv"], name)
    assert (config.model.monotone, config.output) == ({name: 1}, Path("model.json"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("params.json", '{\n\t"objective": "binary:logistic",\n\t"eta": 1e-2, "missing": NaN, "seed": null}'),
        ("params.yaml", "objective: binary:logistic\neta: 0.01\nmissing: .nan\nenable_categorical: true"),
    ],
)
def test_xgboost_is_detected_and_the_data_can_be_added(convert_text, name, text):
    assert convert_text(text, name=name) == ""
    model = load_config("job.yaml", ["data.train=rows.csv", "data.target=y"]).model
    assert (model.objective, model.learning_rate, model.max_depth) == ("logistic", 0.01, 6)


@pytest.mark.parametrize(
    ("name", "text", "expected_phrase"),
    [
        (
            "train.conf",
            "boosting = dart\nlinear_tree = true",
            r"linear_tree.*\nboosting='dart'.*\n.*--errors warn",
        ),
        ("train.conf", "task = predict", "task='predict'"),
        ("train.conf", "\nnum_leaves: 3", "train.conf, line 2: expected `name = value`"),
        ("train.conf", "# empty", "has no parameters"),
        ("train.conf", "data = absent\nlabel = name:y\nweight = 1", "must be an existing file"),
        ("params.json", "[1]", "should map parameters to values"),
        ("params.json", '{"eta": 0.1}', "pass --from lightgbm or --from xgboost"),
    ],
)
def test_invalid_file_is_rejected(convert_text, name, text, expected_phrase):
    with pytest.raises(InputError, match=expected_phrase):
        convert_text(text, name=name)
