import csv
import io
import json
import os
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import mpigbdt
from mpigbdt.errors import InputError, MpigbdtError
from mpigbdt.io.writers import CsvWriter, OutputText
from tests.support.sample_tables import make_churn_frame, make_houses_frame


def parse_csv(text):
    """Parse the CSV `text`, without interpreting any token as missing."""
    return pd.read_csv(io.StringIO(text), keep_default_na=False)


def train_model(frame, target, data=None, **settings):
    """Write `frame` to custom.csv, and train custom.json on it."""
    frame.to_csv("custom.csv", index=False)
    data = {"train": "custom.csv", "target": target, **(data or {})}
    return mpigbdt.train({"data": data, "model": {"rounds": 5, **settings}, "output": "custom.json"})


def test_numbers_read_back_exactly(run_cli):
    output_frame = parse_csv(run_cli("predict houses.json houses.csv"))
    assert list(output_frame) == ["prediction"]
    assert np.array_equal(output_frame.prediction, mpigbdt.load("houses.json").predict(make_houses_frame()))


def test_any_float_reads_back_exactly():
    numbers = np.random.default_rng(0).integers(0, 2**64, (3, 999), np.uint64).view(float)
    for chunk_values in (np.nan_to_num(numbers), np.array([[np.inf, -np.inf], [0.1, 1e-7]])):
        lines = CsvWriter([], [], verbatim=False).encode_chunk([], chunk_values).decode().splitlines()
        assert [[float(cell) for cell in line.split(",")] for line in lines] == chunk_values.T.tolist()


@pytest.mark.parametrize("name", ["churn", "plan"])
def test_a_classifier_writes_the_label_and_the_probabilities(run_cli, name):
    output_frame = parse_csv(run_cli(f"predict {name}.json churn.csv"))
    model = mpigbdt.load(f"{name}.json")
    probabilities = model.predict(make_churn_frame())
    assert list(output_frame) == ["prediction", *(f"probability_{label}" for label in model.classes)]
    assert np.array_equal(output_frame.iloc[:, 1:], probabilities)
    assert output_frame.prediction.tolist() == [
        model.classes[index] for index in probabilities.argmax(axis=1)
    ]


def test_raw_rounds_and_contributions(run_cli):
    assert list(parse_csv(run_cli("predict churn.json churn.csv --raw"))) == ["raw"]
    raw = parse_csv(run_cli("predict plan.json churn.csv --raw --rounds 3"))
    assert list(raw) == ["raw_monthly", "raw_one year", "raw_two years"]
    assert np.array_equal(
        raw, mpigbdt.load("plan.json").first_rounds(3).predict(make_churn_frame(), raw=True)
    )
    contributions = parse_csv(run_cli("predict plan.json churn.csv --contributions --rounds 3"))
    assert list(contributions)[:5] == [
        "months_monthly",
        "charge_monthly",
        "churn_monthly",
        "bias_monthly",
        "months_one year",
    ]
    assert contributions.to_numpy().reshape(-1, 3, 4).sum(axis=2) == pytest.approx(raw.to_numpy())


def test_parquet_output_equals_csv_output(run_cli):
    expected = parse_csv(run_cli("predict churn.json churn.csv --keep id --keep plan"))
    assert run_cli("predict churn.json churn.csv --keep id --keep plan -o new/directory/out.parquet") == ""
    pd.testing.assert_frame_equal(pd.read_parquet("new/directory/out.parquet"), expected.astype({"id": str}))


@pytest.mark.parametrize("options", ["--keep id", "--contributions --rounds 2"])
def test_the_output_does_not_depend_on_the_thread_count(run_cli, options):
    for shard_index in range(5):
        make_churn_frame()[60 * shard_index : 60 * (shard_index + 1)].to_csv(
            f"part{shard_index}.csv", index=False
        )
    expected = run_cli(f"predict plan.json churn.csv --threads 1 {options}")
    assert run_cli(f"predict plan.json part*.csv --threads 3 {options}") == expected


def test_a_file_with_no_rows_gives_an_empty_table(run_cli):
    make_houses_frame(0).to_csv("none.csv", index=False)
    assert run_cli("predict houses.json none.csv") == "prediction\n"
    run_cli("predict houses.json none.csv -o none.parquet")
    assert pd.read_parquet("none.parquet").shape == (0, 1)


def test_duplicate_column_names_get_a_suffix(run_cli):
    header = run_cli("predict houses.json new.csv --contributions --keep area").splitlines()[0]
    assert header == "area_,area,rooms,age,district,sold,bias"


def test_text_is_written_unchanged(run_cli):
    labels = ['a,"b"', "two\nlines", "价格", "%s%b", "-", "+ve", "<=50K", "@name", "-1e-5", "007"]
    frame = pd.DataFrame({'x"; --': np.arange(200) // 20, "distance, km": np.repeat(labels, 20)})
    train_model(frame, "distance, km", learning_rate=1, row_sample=1)
    rows = list(csv.reader(io.StringIO(run_cli("predict custom.json custom.csv --keep", "distance, km"))))
    assert set(rows[0]) == {"distance, km", "prediction", *(f"probability_{label}" for label in labels)}
    assert [row[:2] for row in rows[1:]] == [[label, label] for label in frame["distance, km"]]
    assert next(csv.reader(io.StringIO(run_cli("predict custom.json custom.csv --contributions"))))[
        0
    ].startswith('x"; --_')


@pytest.mark.parametrize("formula", ["=1+1", "+1+1", "-2+3", "@SUM(A1)", "\t=A1", "-cmd|' /C calc'!A0"])
def test_a_formula_is_escaped_unless_verbatim(formula):
    chunk = [OutputText(["plain", formula])], np.zeros((1, 2))
    assert (
        CsvWriter(["text"], ["raw"], verbatim=False).encode_chunk(*chunk).decode()
        == f"plain,0.0\n'{formula},0.0\n"
    )
    assert (
        CsvWriter(["text"], ["raw"], verbatim=True).encode_chunk(*chunk).decode()
        == f"plain,0.0\n{formula},0.0\n"
    )


def test_a_failure_preserves_the_existing_output(run_cli, sample_directory):
    frame = make_houses_frame(60_000).astype({"area": object})
    frame.loc[59_999, "area"] = "abc"
    frame.to_csv("bad.csv", index=False)
    for output in map(Path, ("out.csv", "out.parquet")):
        output.write_text("earlier")
        original_files = set(sample_directory.iterdir())
        with pytest.raises(InputError, match=r"bad\.csv.*'area'"):
            run_cli(f"predict houses.json bad.csv -o {output}")
        assert (output.read_text(), set(sample_directory.iterdir())) == ("earlier", original_files)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_write_error_preserves_the_existing_output(run_cli, sample_directory, output):
    run_cli(f"predict houses.json houses.csv -o {output}")
    original_files = {path: path.read_bytes() for path in sample_directory.iterdir()}
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, original_limits[1]))
    try:
        with pytest.raises(MpigbdtError, match=f"cannot write {output}: File too large"):
            run_cli(f"predict houses.json houses.csv --contributions -o {output}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert {path: path.read_bytes() for path in sample_directory.iterdir()} == original_files


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("predict houses.json new.csv -o new.csv", "is an input"),
        ("predict houses.json n*.csv -o ./new.csv", "is an input"),
        ("predict houses.json new.csv -o houses.json", "is an input"),
        ("export houses.json --format onnx -o houses.json", "is an input"),
        ("report houses.json houses.csv -o houses.csv", "is an input"),
        ("predict houses.json new.csv -o .", "give the name of a file to write"),
        ("predict houses.json new.csv -o out.csv.gz", "csv or .parquet"),
        ("predict houses.json churn.csv", "'area'"),
        ("predict houses.json new.csv --keep idd", "'idd'"),
        ("predict houses.json new.csv --rounds 21", "has 20"),
        ("predict new.csv houses.json", "is not a model"),
        ("predict houses.json", "Missing argument"),
        ("predict houses.json new.csv --set model.l2=1", "model"),
        ("evaluate houses.json new.csv", "'price'"),
        ("evaluate houses.json houses.csv --metric auc", "^'auc' is not a metric"),
        ("inspect houses.json --tree 20", "no tree 20"),
        ("export houses.json --format pmml -o x", "pmml"),
        ("predct", "No such command"),
    ],
)
def test_invalid_arguments_are_reported_and_print_no_result(run_cli, capsys, command_line, message):
    with pytest.raises(InputError, match=message):
        run_cli(command_line)
    assert capsys.readouterr().out == ""


def test_an_output_that_is_a_symlink_or_a_pipe_is_not_replaced(run_cli):
    Path("real.csv").touch(mode=0o600)
    Path("link.csv").symlink_to("real.csv")
    run_cli("predict houses.json new.csv -o link.csv")
    assert Path("link.csv").is_symlink()
    assert Path("real.csv").read_text() == run_cli("predict houses.json new.csv -o -")
    assert Path("real.csv").stat().st_mode & 0o777 == 0o600

    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        run_cli("predict houses.json new.csv -o pipe")
        assert pipe.read() == Path("real.csv").read_text()


def test_set_overrides_the_read_settings(run_cli):
    Path("latin.csv").write_text(Path("new.csv").read_text().replace("id,", "numéro,"), encoding="latin-1")
    expected = run_cli("predict houses.json new.csv")
    assert run_cli("predict houses.json latin.csv --set data.encoding=latin-1") == expected


def test_evaluate_equals_scikit_learn(run_cli):
    probability = mpigbdt.load("churn.json").predict(make_churn_frame())[:, 1]
    positive = make_churn_frame().churn == "yes"
    assert json.loads(run_cli("evaluate churn.json churn.csv --json")) == pytest.approx(
        {
            "logloss": metrics.log_loss(positive, probability),
            "auc": metrics.roc_auc_score(positive, probability),
            "accuracy": metrics.accuracy_score(positive, probability > 0.5),
        }
    )
    assert run_cli("evaluate houses.json houses.csv --metric r2").split()[0] == "r2"


def test_an_undefined_metric_is_null(run_cli):
    make_churn_frame().query("churn == 'no'").to_csv("stayed.csv", index=False)
    assert json.loads(run_cli("evaluate churn.json stayed.csv --metric auc --json")) == {"auc": None}


def test_weights_and_exposure_are_read_from_the_file(run_cli):
    frame = make_churn_frame().assign(visits=np.arange(300) % 4, weight=np.arange(300) % 3 + 1)
    model = train_model(frame, "visits", {"exposure": "months", "weight": "weight"}, objective="poisson")
    predicted = parse_csv(run_cli("predict custom.json custom.csv")).prediction
    assert predicted.to_numpy() == pytest.approx(model.predict(frame.assign(months=1)) * frame.months)
    expected = metrics.mean_poisson_deviance(frame.visits, predicted, sample_weight=frame.weight)
    assert json.loads(run_cli("evaluate custom.json custom.csv --json"))["deviance"] == pytest.approx(
        expected
    )
