"""Commands and training jobs take the models of LightGBM and XGBoost."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import mpigbdt
from mpigbdt import InputError
from mpigbdt.cli.main import run_command
from mpigbdt.parallel.communicator import Communicator
from tests.support.foreign_models import (
    QUERY_SIZES,
    make_matrix,
    make_target,
    save_booster,
    train_lightgbm,
    train_xgboost,
)
from tests.support.launch import run_mpigbdt

MATRIX = make_matrix(np.random.default_rng(0))
TARGET = make_target(np.random.default_rng(1), MATRIX, "")
FRAME = pd.DataFrame(MATRIX, columns=["unit price", "b", "c", "d"])
TRAINERS = pytest.mark.parametrize("train", [train_lightgbm, train_xgboost])
NEW_ROUNDS = {"rounds": 3, "learning_rate": 0.3, "max_depth": 3}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Change to an empty directory, and return a function that returns the stdout of a command line."""
    monkeypatch.chdir(tmp_path)

    def capture_stdout(command_line):
        capsys.readouterr()
        run_command(command_line.split(), Communicator())
        return capsys.readouterr().out

    return capture_stdout


def predict_with_peer(booster):
    return (
        booster.inplace_predict(MATRIX, validate_features=False)
        if isinstance(booster, xgboost.Booster)
        else booster.predict(MATRIX)
    )


def read_predictions(output):
    return pd.read_csv(io.StringIO(output))["prediction"]


def compute_rmse(predictions):
    return np.sqrt(np.mean((predictions - TARGET) ** 2))


def write_libsvm_file(path, target):
    """Write MATRIX with indices from 0, with its zeros but without its missing values."""
    lines = [
        " ".join(
            [str(label), *(f"{index}:{value}" for index, value in enumerate(row) if not np.isnan(value))]
        )
        for label, row in zip(target, MATRIX, strict=True)
    ]
    Path(path).write_text("\n".join(lines))


@TRAINERS
def test_commands_match_columns_by_name(train, run):
    booster = train({}, FRAME, TARGET)
    path = save_booster(booster, Path())
    expected = predict_with_peer(booster)
    table = FRAME.assign(y=TARGET).iloc[:, ::-1]
    table.to_csv("data.csv", index=False)
    table.assign(id=1).to_parquet("data.parquet")
    Path("model.gz").write_bytes(gzip.compress(path.read_bytes().replace(b"\n", b" \t\r\n")))

    np.testing.assert_allclose(read_predictions(run("predict model.gz data.csv")), expected, atol=2e-6)
    assert run(f"predict {path} data.csv --contributions").startswith("unit price,b,c,d,bias")
    for arguments in ("data.csv", "data.parquet --target y", "data.parquet --target 0"):
        metrics = json.loads(run(f"evaluate {path} {arguments} --json"))
        assert metrics["rmse"] == pytest.approx(compute_rmse(expected), rel=1e-5)
    with pytest.raises(InputError, match=r"pass --target.* has 'y' and 'id'|pass --target.* has 'y', 'id'"):
        run(f"evaluate {path} data.parquet")
    assert f"from {path.stem}" in run(f"inspect {path}")
    assert "leaf" in run(f"inspect {path} --tree 0")


@TRAINERS
def test_models_without_names_match_columns_by_position(train, run):
    booster = train({}, MATRIX, TARGET)
    path = save_booster(booster, Path())
    expected = predict_with_peer(booster)
    FRAME.to_csv("features.csv", index=False)
    FRAME.assign(y=TARGET).to_csv("labeled.csv", index=False)
    FRAME.assign(y=TARGET).to_csv("bare.csv", index=False, header=False)

    for arguments in (
        "features.csv",
        "labeled.csv --target y",
        "labeled.csv --keep y",
        "bare.csv --target 4",
    ):
        np.testing.assert_allclose(read_predictions(run(f"predict {path} {arguments}")), expected, atol=2e-6)
    np.testing.assert_allclose(mpigbdt.load(path).predict(FRAME), expected, atol=2e-6)
    with pytest.raises(InputError, match=r"5 columns to match by position.*--target"):
        run(f"predict {path} labeled.csv")


@pytest.mark.parametrize("table", [MATRIX, FRAME])
def test_lightgbm_label_comes_first_without_a_header(table, run):
    booster = train_lightgbm({}, table, TARGET)
    np.savetxt("data.tsv", np.column_stack([TARGET, MATRIX]), delimiter="\t")
    metrics = json.loads(run(f"evaluate {save_booster(booster, Path())} data.tsv --json"))
    assert metrics["rmse"] == pytest.approx(compute_rmse(booster.predict("data.tsv")))


@pytest.mark.parametrize("is_categorical", [False, True])
def test_libsvm_files_follow_the_rule_of_each_library(is_categorical, run):
    write_libsvm_file("data.svm", TARGET)
    booster = train_lightgbm({}, MATRIX, TARGET, [3] * is_categorical)
    predictions = read_predictions(run(f"predict {save_booster(booster, Path())} data.svm"))
    np.testing.assert_allclose(predictions, booster.predict("data.svm"), atol=1e-12)
    booster = train_xgboost({}, MATRIX, TARGET, ["q", "q", "q", "c" if is_categorical else "q"])
    predictions = read_predictions(run(f"predict {save_booster(booster, Path())} data.svm"))
    np.testing.assert_allclose(predictions, predict_with_peer(booster), atol=2e-6)


def test_classes_and_groups_are_set_by_options(run):
    labels = make_target(np.random.default_rng(0), MATRIX, "multi")
    booster = train_lightgbm({"objective": "multiclass"}, FRAME, labels)
    path = save_booster(booster, Path())
    FRAME.assign(kind=np.array(["x", "y", "z"])[labels]).to_csv("data.csv", index=False)
    metrics = json.loads(run(f"evaluate {path} data.csv --classes x,y,z --json"))
    assert metrics["accuracy"] == pytest.approx((booster.predict(MATRIX).argmax(axis=1) == labels).mean())
    run(f"report {path} data.csv --classes x,y,z -o report.html")
    assert "<h2>Fit on" in Path("report.html").read_text()
    with pytest.raises(InputError, match="3 distinct labels"):
        mpigbdt.load(path, classes=["x", "y"])

    save_booster(train_lightgbm({"objective": "lambdarank"}, FRAME, labels), Path())
    FRAME.assign(grade=labels, query=np.arange(len(labels)) // 10).to_csv("data.csv", index=False)
    with pytest.raises(InputError, match="pass --group"):
        run(f"evaluate {path} data.csv --target grade")
    assert json.loads(run(f"evaluate {path} data.csv --group query --json"))["ndcg@10"] > 0.9


def test_category_names_are_rejected_where_the_model_has_only_codes(tmp_path):
    model = mpigbdt.load(save_booster(train_lightgbm({}, FRAME, TARGET, ["d"]), tmp_path))
    with pytest.raises(InputError, match=r"'Bern'.*pass its codes"):
        model.predict(FRAME.assign(d="Bern"))


@TRAINERS
@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("source", ["frame", "bare.csv", "data.svm"])
def test_training_continues_an_imported_model(train, has_names, source, run):
    booster = train({"zero_as_missing": True}, FRAME if has_names else MATRIX, TARGET)
    path = save_booster(booster, Path())
    FRAME.assign(y=TARGET).to_csv("bare.csv", index=False, header=False)
    write_libsvm_file("data.svm", TARGET)
    data = {
        "frame": {"train": FRAME.assign(y=TARGET, id=1), "target": "y", "ignore": "id"},
        "bare.csv": {"train": source, "target": 4},
        "data.svm": {"train": source, "target": 0},
    }[source]
    model = mpigbdt.train({"data": data, "model": {"init_model": str(path), **NEW_ROUNDS}})

    expected = predict_with_peer(booster)
    assert model.rounds == 8
    np.testing.assert_allclose(model.first_rounds(5).predict(MATRIX), expected, atol=2e-6)
    assert compute_rmse(model.predict(MATRIX)) < compute_rmse(expected)
    FRAME.assign(y=TARGET).to_csv("frame", index=False)
    metrics = json.loads(run(f"evaluate model.json {source} --json"))
    assert metrics["rmse"] ** 2 == pytest.approx(model.history["train"]["mse"][-1])


@pytest.mark.parametrize(
    ("train", "objective"), [(train_lightgbm, "lambdarank"), (train_xgboost, "rank:ndcg")]
)
def test_training_continues_an_imported_ranker(train, objective, tmp_path):
    grades = np.digitize(TARGET, np.quantile(TARGET, [0.5, 0.8]))
    booster = train({"objective": objective}, MATRIX, grades)
    table = FRAME.assign(y=grades, query=np.repeat(np.arange(len(QUERY_SIZES)), QUERY_SIZES))
    model = mpigbdt.train(
        {
            "data": {"train": table, "target": "y", "group": "query"},
            "model": {"init_model": str(save_booster(booster, tmp_path)), **NEW_ROUNDS},
            "output": False,
        }
    )
    assert (model.settings.objective, model.rounds) == ("lambdarank", 8)
    np.testing.assert_allclose(model.first_rounds(5).predict(table), predict_with_peer(booster), atol=2e-6)


def test_training_adds_an_exposure_and_new_categories(tmp_path):
    booster = train_lightgbm({"objective": "poisson"}, FRAME, TARGET, ["d"])
    table = FRAME.assign(y=TARGET, years=2.0).replace({"d": {70: 71}})
    model = mpigbdt.train(
        {
            "data": {"train": table, "target": "y", "exposure": "years"},
            "model": {"init_model": str(save_booster(booster, tmp_path)), **NEW_ROUNDS},
            "output": False,
        }
    )
    assert "71" in model.schema.features[3].levels
    np.testing.assert_allclose(
        model.first_rounds(5).predict(table), 2 * booster.predict(table[FRAME.columns])
    )


@TRAINERS
@pytest.mark.parametrize("table", [MATRIX, FRAME, scipy.sparse.csr_matrix(np.nan_to_num(MATRIX))])
def test_estimators_continue_an_imported_model(train, table, tmp_path):
    labels = (TARGET > 1).astype(int)
    booster = train({"objective": "binary" if train is train_lightgbm else "binary:logistic"}, table, labels)
    path = save_booster(booster, tmp_path)
    classifier = mpigbdt.Classifier(init_model=str(path), **NEW_ROUNDS).fit(table, labels)
    log_loss = -np.log(classifier.predict_proba(table)[np.arange(len(labels)), labels]).mean()
    assert log_loss == pytest.approx(classifier.model_.history["train"]["logloss"][-1])
    np.testing.assert_array_equal(
        classifier.model_.first_rounds(5).predict(table), mpigbdt.load(path).predict(table)
    )


def test_ranks_predict_with_an_imported_model(tmp_path):
    booster = train_lightgbm({}, FRAME, TARGET, ["d"])
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    process = run_mpigbdt("predict", save_booster(booster, tmp_path), tmp_path / "data.csv", ranks=2)
    np.testing.assert_allclose(read_predictions(process.stdout), booster.predict(FRAME), atol=1e-12)
