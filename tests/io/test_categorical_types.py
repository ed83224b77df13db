"""Column types that pandas, Polars and Arrow declare, in memory and in files, on any number of ranks."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import mpigbdt
from mpigbdt.dataset.schema import Feature
from tests.support.data_files import raises_input_error

pytestmark = pytest.mark.multi_rank

SIZES = ("None", "small", "medium", "large", "huge")


@pytest.fixture
def train(comm):
    """Return a function that trains on a table that every rank passes, or on files."""

    def train_model(table, model=None, **data):
        settings = {"rounds": 10, "learning_rate": 0.5} | (model or {})
        config = {"data": {"train": table, "target": "y"} | data, "model": settings, "output": False}
        return mpigbdt.train(config | {"run": {"threads": 1}}, comm=getattr(comm, "mpi_comm", None))

    return train_model


@pytest.fixture
def write_file(comm, tmp_path):
    """Return a function that calls `writer(path)` on the master, and returns the path on every rank."""

    def write_on_master(name, writer):
        if comm.is_master:
            writer(tmp_path / name)
        return comm.broadcast(str(tmp_path / name))

    return write_on_master


def make_store_frame():
    """Return rows whose target is a random effect of a categorical column of integers."""
    stores = np.arange(4000) % 200
    effects = np.random.default_rng(0).normal(size=200)
    return pd.DataFrame({"store": pd.Categorical(stores), "y": effects[stores]})


def make_size_frame(levels=SIZES):
    """Return rows of all but the last level, whose targets increase except at one level."""
    codes = np.arange(400) % 4
    sizes = pd.Categorical.from_codes(codes, list(levels), ordered=True)
    return pd.DataFrame({"size": sizes, "y": np.array([0.0, 4, 2, 9])[codes]})


def test_a_categorical_type_of_numbers_is_categorical_in_every_format(train, write_file):
    frame = make_store_frame()
    explicit_model = train(frame.astype({"store": int}), categorical=["store"])
    expected = explicit_model.predict(frame)
    assert 1 - np.var(frame.y - expected) / np.var(frame.y) > 0.98
    table = pa.table(frame).replace_schema_metadata()
    for source in (
        frame,
        table,
        pl.from_pandas(frame.astype({"store": str})).cast({"store": pl.Categorical}),
        write_file("pandas.parquet", frame.to_parquet),
        write_file("arrow.parquet", lambda path: pa.parquet.write_table(table, path)),
        write_file("pandas.arrow", frame.to_feather),
    ):
        assert np.array_equal(train(source).predict(frame), expected)


def test_estimator_uses_a_categorical_type():
    frame = make_store_frame()
    estimator = mpigbdt.Regressor(rounds=10, learning_rate=0.5, threads=1).fit(frame[["store"]], frame.y)
    assert estimator.score(frame[["store"]], frame.y) > 0.98


def test_dictionary_encoding_is_not_a_categorical_type(train, write_file):
    table = pa.table(make_store_frame().astype({"store": int}))
    path = write_file(
        "encoded.parquet", lambda path: pa.parquet.write_table(table, path, use_dictionary=True)
    )
    assert train(path).schema.features == (Feature("store"),)


def test_a_numeric_feature_reads_the_values_of_a_categorical_type(train):
    frame = make_store_frame()
    frame["store"] = frame.store.cat.rename_categories(lambda store: 1000 - store)
    numeric_frame = frame.astype({"store": int})
    model = train(frame, numeric=["store"])
    assert np.array_equal(model.predict(frame), train(numeric_frame).predict(numeric_frame))
    assert train(frame, {"init_model": model}).schema.features == (Feature("store"),)


@pytest.mark.parametrize("levels", [["0", "1", "2", "3", "4+"], [0, 1, 2, 3, "4+"]])
def test_a_declared_level_that_training_lacked_is_a_new_category(train, levels):
    model = train(make_size_frame(levels))
    with pytest.warns(UserWarning, match="new categories, such as '4\\+'"):
        predictions = model.predict(pd.DataFrame({"size": pd.Categorical(["4+", None])}))
    assert predictions[0] == predictions[1]


def test_a_target_of_a_categorical_type_has_classes(train):
    frame = pd.DataFrame({"x": np.arange(90) % 3, "y": pd.Categorical(np.arange(90) % 3 + 1)})
    assert train(frame).classes == ["1", "2", "3"]
    assert train(frame, {"objective": "squared_error"}).classes == []


def test_unique_column_of_a_categorical_type_is_excluded(train):
    frame = make_size_frame().assign(key=pd.Categorical([f"k{row}" for row in range(400)]))
    assert train(frame).feature_names == ["size"]


def test_an_ordered_type_can_be_monotone_in_every_format(train, write_file, tmp_path):
    frame = make_size_frame()
    enum_frame = pl.from_pandas(frame.astype({"size": str})).cast({"size": pl.Enum(SIZES)})
    for source in (
        frame,
        enum_frame,
        write_file("pandas.parquet", lambda path: frame.to_parquet(path, row_group_size=3)),
        write_file("polars.parquet", enum_frame.write_parquet),
        write_file("pandas.arrow", frame.to_feather),
    ):
        train(source, {"monotone": {"size": 1}}).save(tmp_path / "model.json")
        model = mpigbdt.load(tmp_path / "model.json")
        assert model.schema.features == (Feature("size", "ordinal", SIZES),)
        assert model.predict({"size": list(SIZES)}) == pytest.approx([0, 3, 3, 9, 9], abs=0.1)
    continued_model = train(frame.astype({"size": str}).replace("None", "new"), {"init_model": model})
    assert continued_model.schema.features == model.schema.features


@pytest.mark.parametrize(
    ("levels", "kind"),
    [
        ([1, 2, 3, 4, 5], "numeric"),
        ([5, 4, 1, 2, 3], "ordinal"),
        ([0, 1, 2, 3, "4+"], "ordinal"),
        (pd.interval_range(0, 5), "ordinal"),
    ],
)
def test_a_monotone_column_follows_the_declared_order(train, levels, kind):
    frame = make_size_frame(levels)
    model = train(frame, {"monotone": {"size": 1}})
    assert model.schema.features[0].kind == kind
    assert model.predict(frame[:4]) == pytest.approx([0, 3, 3, 9], abs=0.1)


def test_a_monotone_column_needs_one_order(train, write_file):
    with raises_input_error("'store' has an unordered categorical type", "data.numeric"):
        train(make_store_frame(), {"monotone": {"store": 1}})
    paths = [
        write_file("ascending.parquet", make_size_frame().to_parquet),
        write_file("descending.parquet", make_size_frame(SIZES[::-1]).to_parquet),
    ]
    with raises_input_error("give all parts the same ordered categorical type"):
        train(paths, {"monotone": {"size": 1}})


def test_ranks_without_rows_receive_the_types(train, comm):
    frame = make_size_frame().assign(hits=[[1, 2]] * 400)
    model = train(frame if comm.rank == comm.size - 1 else None, {"monotone": {"size": 1}})
    assert model.schema.features == (Feature("size", "ordinal", SIZES),)


def test_an_ordered_column_of_unreadable_levels_can_be_ignored(train):
    frame = make_size_frame().assign(digest=pd.Categorical([b"\xff", b"a"] * 200, ordered=True))
    assert train(frame, ignore=["digest"]).feature_names == ["size"]


def test_estimators_on_several_ranks_match_targets_by_label(comm):
    x = np.random.default_rng(comm.rank).random((200, 1))
    targets = pd.DataFrame({"u": x[:, 0], "v": 50 - x[:, 0]})
    estimator = mpigbdt.Regressor(
        rounds=10, learning_rate=0.5, threads=1, comm=getattr(comm, "mpi_comm", None)
    )
    estimator.fit(x, targets[["v", "u"]] if comm.rank else targets)
    assert estimator.predict(x) == pytest.approx(targets.to_numpy(), abs=0.1)


def test_nested_columns_are_excluded(train, write_file):
    frame = make_size_frame().assign(hits=[[1, 2]] * 400)
    for source in (frame, write_file("a.parquet", frame.to_parquet), write_file("a.arrow", frame.to_feather)):
        assert train(source).feature_names == ["size"]


def test_chunks_whose_dictionaries_overflow_their_index_type_together(train, write_file):
    indices = pa.array(np.arange(280) % 70, pa.int8())
    chunks = [
        pa.DictionaryArray.from_arrays(indices, [f"{prefix}{number}" for number in range(70)])
        for prefix in "ab"
    ]
    table = pa.table({"x": pa.chunked_array(chunks), "y": np.repeat([0.0, 1.5], 280) + np.arange(560) % 2})
    string_table = table.set_column(0, "x", table["x"].cast(pa.string()))
    expected = train(string_table).predict(string_table)

    def write_stream(path):
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)

    for source in (
        table,
        write_file("a.arrows", write_stream),
        write_file("groups.parquet", lambda path: pa.parquet.write_table(table, path, row_group_size=280)),
        write_file("group.parquet", lambda path: pa.parquet.write_table(table, path)),
    ):
        model = train(source)
        assert len(model.schema.features[0].levels) == 140
        assert np.array_equal(model.predict(table), expected)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_polars_integers_of_128_bits(train, dtype):
    frame = pl.DataFrame({"x": [None, *range(99)], "key": range(100), "y": np.arange(100.0)})
    int128_frame = frame.cast({"x": dtype, "key": dtype})
    expected = train(frame, ignore=["key"]).predict(frame)
    assert np.array_equal(train(int128_frame, ignore=["key"]).predict(int128_frame), expected)


@pytest.mark.parametrize("container", [list, np.array, lambda cells: pd.Series(cells, dtype=object)])
def test_a_lone_surrogate_is_a_category(train, container, tmp_path):
    train({"x": container(["a\udc80", "b"] * 60), "y": [1.0, 5, 1, 5.1] * 30}).save(tmp_path / "model.json")
    model = mpigbdt.load(tmp_path / "model.json")
    assert model.predict({"x": container(["a\udc80", "b"])}) == pytest.approx([1, 5], abs=0.1)


def test_a_lone_surrogate_in_a_column_name_is_rejected(train):
    with raises_input_error("has a lone surrogate", "rename the column"):
        train({"a\udc80": [1, 2, 3], "y": [1, 2, 4]})
