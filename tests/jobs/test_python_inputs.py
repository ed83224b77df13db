"""Objective functions, class weights and initial models."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.utils.class_weight import compute_sample_weight

import mpigbdt
from mpigbdt.model.file import save_model, to_document
from tests.io.test_frame_source import get_local_row_slice, get_mpi_comm, make_frame_config, train_to_document
from tests.support.data_files import raises_input_error
from tests.support.sample_tables import make_churn_frame, make_houses_frame

pytestmark = pytest.mark.multi_rank

FIXED_SETTINGS = {
    "l2": 1,
    "min_child_weight": 1,
    "min_samples_leaf": 1,
    "learning_rate": 0.3,
    "row_sample": 0.8,
}
MULTICLASS_FRAME = make_houses_frame().assign(
    price=lambda frame: frame.rooms.clip(1, 4).map("kind {}".format), rooms=0
)


def differentiate_squared_error(target, score):
    return score - target, np.ones_like(score)


def differentiate_log_loss(target, score):
    return expit(score) - target, expit(score) * expit(-score)


def train(*arguments, **options):
    return mpigbdt.train(make_frame_config(*arguments, **options))


@pytest.mark.parametrize("roles", [{}, {"weight": "area", "offset": "rooms"}])
def test_squared_error_as_a_function_predicts_as_the_built_in_one(data_files, roles):
    def mutate_arguments(target, score):
        score -= target
        target[:] = 1
        return score, target

    frame = make_houses_frame()
    output = data_files.directory / "model.json"
    local_frame = frame.iloc[get_local_row_slice(data_files.comm)]
    expected = train(frame, model=FIXED_SETTINGS | {"base_score": 0}, **roles).predict(frame)
    model = mpigbdt.train(
        make_frame_config(local_frame, model=FIXED_SETTINGS | {"objective": mutate_arguments}, **roles)
        | {"output": output}
    )
    for candidate_model in (model, mpigbdt.load(output), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(candidate_model.predict(frame), expected)


def test_a_metric_chooses_the_rounds_of_a_function(comm):
    frame = make_churn_frame()[["months", "charge"]]
    label = make_churn_frame().churn
    settings = {
        "max_depth": 2,
        "learning_rate": 0.3,
        "comm": get_mpi_comm(comm),
        "objective": differentiate_log_loss,
    }
    estimator = mpigbdt.Classifier(**settings, metrics="logloss", class_weight={"yes": 2}).fit(frame, label)
    assert 1 < estimator.model_.rounds < 100
    assert estimator.score(frame, label) > 0.75
    with raises_input_error("`rounds: auto` needs model.metrics"):
        mpigbdt.Classifier(**settings).fit(frame, label)
    with raises_input_error("auc needs targets of 0 and 1"):
        train(make_houses_frame(), model={"objective": differentiate_squared_error, "metrics": "auc"})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda y, s: (np.where(y == make_houses_frame().price[299], np.nan, s - y), 1 + 0 * s),
            "the gradient NaN",
        ),
        (lambda y, s: (s - y, np.full_like(s, np.inf)), "the hessian inf"),
        (lambda y, s: (s - y, 1.0), "hessians of shape ()"),
        (lambda y, s: ((s - y)[:, None], s), "gradients of shape"),
        (lambda y, s: s - y, "should return a pair"),
    ],
)
def test_the_return_value_of_a_function_is_validated(comm, function, message):
    with raises_input_error("objective function", message):
        train(make_houses_frame(), model={"objective": function})


def test_an_exception_in_a_function_reaches_the_caller(comm):
    def raise_after_first_round(target, score):
        if score.any():
            raise ValueError("user error")
        return differentiate_squared_error(target, score)

    with pytest.raises(ValueError, match="user error") as exception_info:
        mpigbdt.Regressor(rounds=3, objective=raise_after_first_round, comm=get_mpi_comm(comm)).fit(
            make_houses_frame()[["area"]], make_houses_frame().price
        )
    assert type(exception_info.value) is ValueError


def test_hessians_of_zero_or_less_are_rejected_on_every_rank(comm):
    with raises_input_error("no hessian above 0"):
        train(make_houses_frame(), model={"objective": lambda y, s: (np.sign(s - y), -np.ones_like(s))})


@pytest.mark.parametrize("class_weight", ["balanced", {"kind 1": 3, "kind 4": 0.5}])
def test_class_weights_are_row_weights(comm, class_weight):
    weighted = MULTICLASS_FRAME.assign(weight=compute_sample_weight(class_weight, MULTICLASS_FRAME.price))
    expected = train(weighted, weight="weight", valid=weighted[:50])
    model = train(
        MULTICLASS_FRAME.iloc[get_local_row_slice(comm)],
        model={"class_weight": class_weight},
        valid=MULTICLASS_FRAME[:50],
    )
    assert model.predict(MULTICLASS_FRAME) == pytest.approx(expected.predict(MULTICLASS_FRAME))
    assert model.history["valid"]["logloss"] == pytest.approx(expected.history["valid"]["logloss"])


def test_invalid_class_weights_are_rejected(comm):
    with raises_input_error("'kind 5' is not among the classes 'kind 1'"):
        train(MULTICLASS_FRAME, model={"class_weight": {"kind 5": 2}})
    with raises_input_error("model.class_weight needs classes"):
        train(make_houses_frame(), model={"class_weight": "balanced"})
    with raises_input_error("model.class_weight should be a mapping, or balanced"):
        train(MULTICLASS_FRAME, model={"class_weight": "auto"})


@pytest.mark.parametrize(
    ("frame", "settings"),
    [(make_houses_frame(), {}), (MULTICLASS_FRAME, {"multi_output": "separate"}), (MULTICLASS_FRAME, {})],
)
def test_rounds_added_on_the_same_data_are_those_of_one_run(data_files, frame, settings):
    settings = FIXED_SETTINGS | settings
    path = data_files.directory / "first.json"
    first = mpigbdt.train(make_frame_config(frame, model=settings | {"rounds": 3}) | {"output": path})
    added = train_to_document(
        frame.iloc[get_local_row_slice(data_files.comm)], model=FIXED_SETTINGS | {"init_model": first}
    )
    single_run = train_to_document(frame, model=settings | {"rounds": 7})
    assert (added["trees"], added["base_score"]) == (single_run["trees"], single_run["base_score"])
    for name, curve in single_run["history"]["train"].items():
        assert added["history"]["train"][name] == [None] * 3 + curve[3:]
    assert train_to_document(frame, model=FIXED_SETTINGS | {"init_model": path}) == added


def test_rounds_added_on_new_data_learn_its_new_categories(comm):
    first = train(make_houses_frame(), model={"rounds": 20})
    new_frame = make_houses_frame(seed=1).assign(extra=1)
    new_frame.loc[200:, ["district", "price"]] = "airport", 900_000
    settings = {"init_model": first, "rounds": "auto", "learning_rate": 0.5, "max_depth": 2}
    model = train(
        new_frame.iloc[get_local_row_slice(comm), ::-1], model=settings, split_by="id", valid_fraction=0.2
    )
    assert model.predict(new_frame[200:]).mean() == pytest.approx(900_000, rel=0.02)
    assert model.rounds == np.nanargmin(model.history["valid"]["rmse"]) + 1
    with pytest.warns(UserWarning, match="airport"):
        assert np.array_equal(model.first_rounds(20).predict(new_frame), first.predict(new_frame))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_an_estimator_continues_another_on_rows_that_lack_a_class(data_files, convert):
    X = sparse.random_array((300, 8), density=0.2, rng=0).toarray()
    y = (X[:, 0] > 0) + 10 * (X[:, 1] > 0)
    path = data_files.directory / f"{data_files.comm.rank}.json"
    first = mpigbdt.Classifier(rounds=5).fit(convert(X), y)
    save_model(first.model_, path)
    for initial in (first, first.model_, path):
        continued = mpigbdt.Classifier(rounds=2, init_model=initial).fit(convert(X[y < 11]), y[y < 11])
        assert (continued.classes_.tolist(), continued.model_.rounds) == ([0, 1, 10, 11], 7)
        assert continued.score(X, y) > 0.9


def test_an_incompatible_initial_model_is_rejected(comm):
    first = {"init_model": train(make_houses_frame())}
    with raises_input_error("model.objective is huber, but that of model.init_model is squared_error"):
        train(make_houses_frame(), model=first | {"objective": "huber"})
    with raises_input_error("no column 'area', which the model needs"):
        train(make_houses_frame().drop(columns="area"), model=first)
    with raises_input_error("model.init_model needs 'area' as a feature"):
        train(make_houses_frame(), model=first, ignore="area")
    with raises_input_error("data.offset is set, but model.init_model was trained without one"):
        train(make_houses_frame().assign(shift=1), model=first, offset="shift")
    with raises_input_error("'kind 9' is not a known label"):
        train(MULTICLASS_FRAME.replace("kind 1", "kind 9"), model={"init_model": train(MULTICLASS_FRAME)})
    with raises_input_error("should be a Model or its path, not a dict"):
        train(make_houses_frame(), model={"init_model": {}})


def test_a_checkpoint_holds_the_initial_model_and_belongs_to_one_function(data_files, capsys):
    def make_job_config(function, **run):
        settings = FIXED_SETTINGS | {"objective": function, "init_model": first}
        return make_frame_config(make_houses_frame(seed=1), model=settings) | {
            "output": data_files.directory / "model.json",
            "run": run,
        }

    first = train(make_houses_frame(), model={"objective": differentiate_squared_error})
    expected = to_document(mpigbdt.train(make_job_config(differentiate_squared_error)))
    for _ in range(2):
        with pytest.raises(mpigbdt.Stopped):
            mpigbdt.train(make_job_config(differentiate_squared_error, time_limit=0))
    assert (
        to_document(mpigbdt.load(data_files.directory / "model.checkpoint.json"))["trees"]
        == expected["trees"][:6]
    )
    data_files.comm.allgather(0)
    mpigbdt.train(make_job_config(lambda y, s: (2 * (s - y), 2 + 0 * s)))
    assert ("starting afresh" in capsys.readouterr().err) == data_files.comm.is_master
    assert to_document(mpigbdt.train(make_job_config(differentiate_squared_error))) == expected
    assert ("Resuming" in capsys.readouterr().err) == data_files.comm.is_master
