"""Training from tables in memory, of which each rank passes its own rows."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import mpigbdt
from mpigbdt.model.file import to_document
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_churn_frame, make_houses_frame

pytestmark = pytest.mark.multi_rank

SETTINGS = {"rounds": 4, "max_depth": 3}


def make_mixed_type_frame(row_count=300):
    """Return a frame with a column of each supported pandas type, and one missing target."""
    frame = make_houses_frame(row_count)
    row_indices = np.arange(row_count)
    sale_dates = pd.to_datetime(frame.sold)
    return frame.assign(
        float32=frame.area.astype("float32") / 7,
        flag=frame.rooms > 2,
        nullable=pd.array(np.where(row_indices % 9, frame.rooms, None), "Int64"),
        kind=pd.Categorical(frame.district, ["unused", "suburb", "old town", "hills", "harbour"]),
        timestamp=sale_dates.dt.tz_localize("Asia/Tokyo"),
        month=sale_dates.dt.to_period("M"),
        duration=sale_dates - sale_dates.min(),
        # Only the last rank has an unambiguous date.
        day_first=np.where(row_indices < row_count - 5, "01/02/2024", "31/01/2024"),
        mostly_missing=pd.Series(np.where(row_indices > 250, frame.district, None), dtype=object),
        shop_id=row_indices % 7,
        price=frame.price.where(row_indices != 4),
    )


def get_local_row_slice(comm, row_count=300):
    """Return this rank's slice of an uneven partition, which is empty on rank 1 of three or more."""
    row_offsets = [0, *(max(40, 300 * rank // comm.size - 160) for rank in range(1, comm.size)), row_count]
    return slice(row_offsets[comm.rank], row_offsets[comm.rank + 1])


def get_mpi_comm(comm):
    """Return the mpi4py communicator of `comm`, or None in a single process."""
    return getattr(comm, "mpi_comm", None)


def make_frame_config(table, target="price", model=(), **data):
    """Return a config that trains a small model on `table`, and writes no file."""
    return {
        "data": {"train": table, "target": target, **data},
        "model": SETTINGS | dict(model),
        "output": False,
    }


def train_to_document(*arguments, **options):
    """Train with the arguments of `make_frame_config`, and return the model's JSON document."""
    return to_document(mpigbdt.train(make_frame_config(*arguments, **options)))


def test_frame_matches_its_file_for_any_row_distribution(data_files, capsys):
    comm = data_files.comm
    frame = make_mixed_type_frame().set_index("id")
    frame.index = pd.Index([*frame.index[::-1]], name="key") ** 2
    original_frame = frame.copy(deep=True)
    local_frame = frame.iloc[get_local_row_slice(comm)]
    expected = train_to_document(data_files.save(pa.table(frame)))
    assert len(expected["features"]) == 15
    assert train_to_document(local_frame) == expected
    assert "used once" not in capsys.readouterr().err
    assert train_to_document(frame) == expected
    assert ("used once" in capsys.readouterr().err) == (comm.is_master and comm.size > 1)
    assert (
        train_to_document(frame if comm.rank == comm.size - 1 else [None, {}, pd.DataFrame()][comm.rank % 3])
        == expected
    )
    pd.testing.assert_frame_equal(frame, original_frame)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda frame: frame.to_dict("list"), dict])
def test_all_table_types_give_the_same_model(data_files, convert):
    expected = train_to_document(
        data_files.save(pa.table(make_houses_frame())),
        valid=data_files.save(pa.table(make_houses_frame(50, 1))),
    )
    valid = convert(make_houses_frame(50, 1)) if data_files.comm.is_master else None
    assert (
        train_to_document(
            convert(make_houses_frame().iloc[get_local_row_slice(data_files.comm)]), valid=valid
        )
        == expected
    )


@pytest.mark.parametrize("method", ["exact", "hist"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_borrowed_float_columns_match_a_file(data_files, monkeypatch, dtype, method):
    monkeypatch.setattr("mpigbdt.io.formats.columns.compute_chunk_row_count", lambda _: 10)
    matrix = np.random.default_rng(0).normal(size=(300, 4)).astype(dtype)
    matrix[:, 0] = matrix[:, 0].round()  # Rounding produces some -0.0.
    matrix[:250, 1] = matrix[:250, 1].round()
    for target in (matrix.sum(axis=1), np.where(np.arange(300) == 200, np.nan, matrix.sum(axis=1))):
        matrix.flags.writeable = False
        columns = dict(zip("abcd", matrix.T, strict=True)) | {"price": target}
        expected = train_to_document(data_files.save(pa.table(columns)), model={"method": method})
        local_columns = {
            name: column[get_local_row_slice(data_files.comm)] for name, column in columns.items()
        }
        assert train_to_document(local_columns, model={"method": method}) == expected


def test_different_frames_of_equal_length_are_concatenated(comm):
    frame = make_houses_frame(60).assign(price=lambda frame: frame.price + (frame.id == 59) * comm.rank)
    model = mpigbdt.train(make_frame_config(frame, model={"row_sample": 1}))
    assert model.trees[0].count[0] == 60 * comm.size


def test_invalid_tables_are_rejected_on_every_rank(comm):
    frame = make_houses_frame(50, comm.rank)
    is_last = comm.rank == comm.size - 1
    with raises_input_error("'price' has 49 rows and 'id' has 50"):
        train_to_document(dict(frame) | {"price": frame.price[int(is_last) :]})
    with raises_input_error("column 'age' has the type list"):
        train_to_document(frame.assign(age=[[1, 2]] * 50), numeric=["age"])
    with raises_input_error("two columns named 'age'"):
        train_to_document(frame.rename(columns={"area": "age"}) if is_last else frame)
    with raises_input_error("the table has no rows"):
        train_to_document(None)
    if comm.size > 1:
        with raises_input_error("only one has the column 'age'"):
            train_to_document(frame.drop(columns="age") if is_last else frame)
        with raises_input_error("column 'rooms' holds numbers on rank 0 and text on rank"):
            train_to_document(frame.astype({"rooms": str}) if is_last else frame)


def test_a_callback_on_one_rank_ends_training_or_raises_on_all(comm):
    calls = []

    def record_round(round_number, metrics, model):
        calls.append((round_number, metrics["train"]["mse"], model))
        return round_number == 2 and comm.is_master

    model = mpigbdt.train(make_frame_config(make_houses_frame()), callbacks=[record_round])
    assert model.rounds == 2
    for round_number, loss, partial_model in calls:
        assert (partial_model.rounds, partial_model.history["train"]["mse"][round_number - 1 :]) == (
            round_number,
            [loss],
        )
    assert len(calls) == 2 or not comm.is_master
    with pytest.raises(ZeroDivisionError):
        mpigbdt.train(make_frame_config(make_houses_frame()), callbacks=[lambda *_: 1 / comm.rank])


def test_out_of_fold_predictions_are_in_input_order(comm):
    frame = make_churn_frame().drop(columns="id").astype({"months": float})
    frame.loc[[0, 77], :] = None
    frame.loc[200, "churn"] = None
    result = mpigbdt.cv(make_frame_config(frame.iloc[get_local_row_slice(comm)], "churn"), folds=3)
    assert np.flatnonzero(result.fold == 0).tolist() == [0, 77, 200]
    assert np.isnan(result.predictions[result.fold == 0]).all()
    assert result.classes == ["no", "yes"]
    true_class_probability = np.where(frame.churn == "yes", *result.predictions.T[::-1])
    losses = [-np.log(true_class_probability[result.fold == fold]).mean() for fold in (1, 2, 3)]
    assert losses == pytest.approx([fold["logloss"] for fold in result.folds])
    assert (result.mean["logloss"], result.std["logloss"]) == pytest.approx(
        (np.mean(losses), np.std(losses, ddof=1))
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_an_estimator_trains_on_the_rows_of_all_ranks_only_with_a_communicator(comm, convert):
    X = sparse.random_array((300, 20), density=0.2, rng=0).toarray()
    y = np.where(np.arange(300) > 280, "late", np.where(X[:, 3] > 0, "a", "B"))
    rows = get_local_row_slice(comm)
    single_rank_estimator = mpigbdt.Classifier(**SETTINGS).fit(X, y)
    distributed_estimator = mpigbdt.Classifier(**SETTINGS, comm=get_mpi_comm(comm)).fit(
        convert(X[rows]), y[rows]
    )
    assert distributed_estimator.classes_.tolist() == ["B", "a", "late"]
    assert np.array_equal(
        distributed_estimator.predict_proba(convert(X)), single_rank_estimator.predict_proba(X)
    )
    with raises_input_error("'target' has 299 rows"):
        distributed_estimator.fit(X, y[int(comm.is_master) :])
