"""Configs are parsed from YAML and from arguments, and each error names its location."""

import contextlib
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpigbdt.errors import InputError
from mpigbdt.jobs.config_loading import load_config, parse_read_settings
from tests.support.corruption import corrupt_bytes
from tests.support.data_files import raises_input_error
from tests.support.launch import ROOT

MINIMAL_CONFIG = "data:\n  train: a.csv\n  target: y\n"


@pytest.fixture
def load_config_text(tmp_path):
    def write_and_load(text, *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "job.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize(
    ("value_text", "column"),
    [
        ("no", "no"),
        ("3", 3),
        ('"3"', "3"),
        ("-1", -1),
        ("007", "007"),
        ("1.10", "1.10"),
        ("2024-01-31", "2024-01-31"),
    ],
)
def test_a_column_is_a_name_unless_it_is_a_bare_integer(load_config_text, value_text, column):
    assert load_config_text(f"data:\n  train: a.csv\n  target: {value_text}\n").data.target == column
    assert load_config_text(MINIMAL_CONFIG, f"data.target={value_text}").data.target == column


def test_values_take_their_keys_types(load_config_text):
    config = load_config_text(
        MINIMAL_CONFIG
        + "  header: no\n  positive: yes\n  missing: [null, -999]\n  ignore: id\n  delimiter: tab\n"
        "model:\n  learning_rate: 1e-1\n  rounds: 1e3\n  metrics: auc\n  monotone: {a: +1, 2: -1}\nrun:\n"
    )
    data = config.data
    model = config.model
    assert (data.header, data.positive, data.missing) == (False, "yes", ["null", "-999"])
    assert (data.ignore, data.delimiter) == (["id"], "\t")
    assert (model.learning_rate, model.rounds, model.metrics) == (0.1, 1000, ["auc"])
    assert model.monotone == {"a": 1, 2: -1}


@pytest.mark.parametrize(
    ("value_text", "seconds"),
    [("90", 90), ("0.5", 0.5), ("90s", 90), ("5m", 300), ("5 minutes", 300), ("1h30m", 5400),
     ("11:30:00", 41_400), ("2-00:00:01", 172_801)],
)  # fmt: skip
def test_durations(load_config_text, value_text, seconds):
    assert load_config_text(MINIMAL_CONFIG + f"run:\n  time_limit: {value_text}\n").run.time_limit == seconds


def test_paths_are_relative_to_where_they_are_written(load_config_text, tmp_path):
    config = load_config_text(MINIMAL_CONFIG + "  valid: [v/*.csv, /b.csv]\n", "run.log=out/log")
    assert config.data.train == [f"{tmp_path}/a.csv"]
    assert config.data.valid == [f"{tmp_path}/v/*.csv", "/b.csv"]
    assert (config.output, config.run.log) == (tmp_path / "model.json", Path("out/log"))
    assert load_config_text(MINIMAL_CONFIG, "data.train=*.csv").data.train == ["*.csv"]
    assert load_config({"data": {"train": Path("a.csv"), "target": 0}}).data.train == ["a.csv"]


def test_a_directory_name_is_not_a_glob(tmp_path):
    directory = tmp_path / "run[1]"
    directory.mkdir()
    (directory / "job.yaml").write_text("data: {train: '*.csv', target: y}")
    assert load_config(directory / "job.yaml").data.train == [f"{tmp_path}/run[[]1]/*.csv"]


def test_overrides_replace_and_reset(load_config_text):
    overrides = ["model.l2=", "model.seed=1", "model.seed=2", "data.delimiter=|", "model.monotone.b=-1"]
    config = load_config_text(MINIMAL_CONFIG + "model: {l2: 5, monotone: {a: 1}}\n", *overrides)
    assert (config.model.l2, config.model.seed, config.data.delimiter) == ("auto", 2, "|")
    assert config.model.monotone == {"a": 1, "b": -1}


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("", ["job.yaml is empty"]),
        ("x,y\n1,2\n", ["is not a config"]),
        ("data:\n  train: a.csv\n", ["data.target is required"]),
        ("data: a.csv\n", ["line 1", "data should hold"]),
        ("data:\n\ttrain: a.csv\n", ["line 2", "tabs"]),
        (MINIMAL_CONFIG + "  target: z\n", ["line 4", "data.target is already set on line 3"]),
        (MINIMAL_CONFIG + "  ignore: [a\n", ["not valid YAML"]),
        (MINIMAL_CONFIG + "  weight:\xa0w\n  time: t\n", ["line 4", "no-break space"]),
        (MINIMAL_CONFIG + "model:\n  learning_rat: 1\n", ["line 5", "did you mean model.learning_rate?"]),
        (MINIMAL_CONFIG + "model:\n  n_estimators: 1\n", ["did you mean model.rounds?"]),
        (MINIMAL_CONFIG + "max_depth: 3\n", ["unknown key max_depth; did you mean model.max_depth?"]),
        (MINIMAL_CONFIG + "modle:\n  l2: 3\n", ["did you mean model?"]),
        (
            MINIMAL_CONFIG + "model:\n  rounds: 2.5\n",
            ["line 5: model.rounds should be an integer, or auto, not '2.5'"],
        ),
        (MINIMAL_CONFIG + "model:\n  l2: nan\n", ["model.l2 should be a finite number"]),
        (MINIMAL_CONFIG + "model:\n  max_depth: 1001\n", ["less than or equal to 1000"]),
        (MINIMAL_CONFIG + "model:\n  metrics: [auc, acu]\n", ["line 5", "should be among", "not 'acu'"]),
        (MINIMAL_CONFIG + "run:\n  time_limit: 11:30\n", ["run.time_limit should be a duration"]),
        (MINIMAL_CONFIG + "  encoding: utf-9\n", ["data.encoding should be a text encoding"]),
        (MINIMAL_CONFIG + "  valid: b.csv\n  valid_fraction: 0.2\n", ["line 5", "keep one"]),
        (MINIMAL_CONFIG + "  ignore: [x, y]\n", ["data.ignore lists the target"]),
        (MINIMAL_CONFIG + "  weight: y\n", ["the same column"]),
        (MINIMAL_CONFIG + "  positive: a\nmodel: {objective: huber}\n", ["data.positive", "huber"]),
        (MINIMAL_CONFIG + "model:\n  objective: poison\n", ["line 5", "did you mean 'poisson'?"]),
        (MINIMAL_CONFIG + "model:\n  objective: l2\n", ["line 5", "'l2' is unknown", "squared_error"]),
        (
            MINIMAL_CONFIG + "  exposure: e\nmodel: {objective: huber}\n",
            ["line 4", "log link", "poisson, gamma"],
        ),
        (MINIMAL_CONFIG + "output: a.csv\n", ["output would overwrite data.train"]),
        (MINIMAL_CONFIG + "output: job.yaml\n", ["output would overwrite the config itself"]),
        (MINIMAL_CONFIG + "run: {checkpoint: model.json}\n", ["run.checkpoint would overwrite output"]),
        (MINIMAL_CONFIG.encode() + b"  time: \xe9t\xe9\n", ["UTF-8"]),
        (MINIMAL_CONFIG + "#" * 2**20, ["over 1 MiB"]),
        ("[" * 600, ["nested too deeply"]),
        (
            "a0: &a0 [1]\n" + "".join(f"a{k + 1}: &a{k + 1} [*a{k}, *a{k}]\n" for k in range(40)),
            ["the limit"],
        ),
    ],
    ids=lambda parameter: parameter[-1] if isinstance(parameter, list) else "",
)
def test_an_error_is_reported_in_one_line(load_config_text, text, phrases):
    with raises_input_error(*phrases) as error:
        load_config_text(text)
    assert "\n" not in str(error.value)


def test_errors_in_arguments(load_config_text, tmp_path):
    with raises_input_error("argument 'model.seed=x': model.seed should be an integer"):
        load_config_text(MINIMAL_CONFIG, "model.seed=x")
    with raises_input_error("should be section.key=value"):
        load_config_text(MINIMAL_CONFIG, "model.seed")
    with raises_input_error("cannot read the config", "No such file"):
        load_config(tmp_path / "absent.yaml")


def test_missing_value_tokens_need_no_quotes(load_config_text):
    for token in ("-", "?", "#DIV/0!", "9"):
        assert load_config_text(MINIMAL_CONFIG, f"data.missing={token}").data.missing == [token]
    assert load_config_text(MINIMAL_CONFIG + "  missing: ['-9,5']\n").data.missing == ["-9,5"]
    with raises_input_error("data.missing should be a list in brackets"):
        load_config_text(MINIMAL_CONFIG + "  missing: -999, -1\n")


def test_read_settings():
    assert parse_read_settings(["data.header=false", "data.decimal=,"]).model_dump(exclude_defaults=True) == {
        "header": False,
        "decimal": ",",
    }
    with raises_input_error("data.target=y", "only these can be set here"):
        parse_read_settings(["data.target=y"])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_corrupt_config_is_loaded_or_rejected(tmp_path_factory, data):
    valid_text = (
        MINIMAL_CONFIG
        + "  ignore: [a, 'b']\nmodel: &m\n  rounds: 10\n  monotone: {a: 1}\nrun:\n  time_limit: 1h\n"
    )
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(data.draw(corrupt_bytes(valid_text.encode())))
    with contextlib.suppress(InputError):
        assert load_config(path).data.train


def test_the_reference_page_is_current():
    render_reference_page = runpy.run_path(ROOT / "scripts/config_reference.py")["render_reference_page"]
    assert (ROOT / "docs" / "config.md").read_text(encoding="utf-8") == render_reference_page() + "\n"
