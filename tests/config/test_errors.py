"""Hints for other libraries' parameters, and errors for oversized configs and out-of-range values."""

import tracemalloc

import pytest

from mpigbdt.config.parameter_aliases import KEY_BY_ALIAS, UNSUPPORTED_PARAMETERS
from mpigbdt.config.settings import KEYS
from mpigbdt.errors import InputError
from mpigbdt.jobs.config_loading import load_config

DATA = {"train": "a.csv", "target": "y"}


def get_error_message(source, *overrides):
    with pytest.raises(InputError) as error:
        load_config(source, overrides)
    return str(error.value)


def format_list(items):
    return f"[{', '.join(items)}]"


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [
        ("colsample_bytree", "did you mean model.feature_sample_per_tree?"),
        ("feature_fraction", "did you mean model.feature_sample_per_tree?"),
        ("feature_fraction_bynode", "did you mean model.feature_sample?"),
        ("extra_trees", "did you mean model.random_thresholds?"),
        ("max_leaf_nodes", "did you mean model.max_leaves?"),
        ("thread_count", "did you mean run.threads?"),
        ("scale_pos_weight", "did you mean model.class_weight?"),
        ("colsample_by_tree", "did you mean model.feature_sample_per_tree?"),
        ("max_delta_step", "not supported; remove it"),
        ("bagging_freq", "not supported; remove it"),
        ("min_samples_split", "not supported; remove it"),
        ("max_delta_steps", "unknown key model.max_delta_steps"),
    ],
)
def test_parameter_of_another_library_gets_the_matching_hint(name, expected_hint):
    assert get_error_message({"data": DATA, "model": {name: 1}}).endswith(expected_hint)


def test_aliases_are_unambiguous_and_map_to_existing_keys():
    assert set(KEY_BY_ALIAS.values()) <= set(KEYS)
    assert UNSUPPORTED_PARAMETERS.isdisjoint(KEY_BY_ALIAS)
    assert {key.rpartition(".")[2] for key in KEYS}.isdisjoint([*KEY_BY_ALIAS, *UNSUPPORTED_PARAMETERS])


OVERSIZED_CONFIGS = {
    "unknown key kkk": f"? {'k' * 400_000}\n:\n" + "".join(f"  a{index}: 1\n" for index in range(20_000)),
    "aliases expanded": f"data:\n  target: y\n  train: [&path {'a/' * 1000}b{', *path' * 20_000}]",
    "at most 4,096 characters": f"data:\n  target: y\n  train: {'a/' * 400_000}b",
    "list 't0' only once": "data:\n  train: a.csv\n  target: "
    + format_list(f"t{index % 39_999}" for index in range(40_000)),
    "data.train lists over 100,000 items": f"data:\n  target: y\n  train: {format_list('a' * 100_001)}",
    "unknown key k9": "".join(f"k{index}: 1\n" for index in range(20_000)),
    "should be a duration": f"data: {{train: a.csv, target: y}}\nrun:\n  time_limit: {'1s' * 400_000}x",
}


@pytest.mark.parametrize("expected_phrase", OVERSIZED_CONFIGS)
def test_oversized_config_gives_a_short_error_in_bounded_memory(tmp_path, expected_phrase):
    path = tmp_path / "job.yaml"
    path.write_text(OVERSIZED_CONFIGS[expected_phrase])
    tracemalloc.start()
    try:
        message = get_error_message(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert expected_phrase in message
    assert len(message) < 3_000
    assert peak_bytes < 50 * 2**20


def test_yaml_alias_has_the_value_of_its_anchor(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "data: {train: a.csv, target: y, numeric: &names [a, b]}\nmodel: {interactions: [*names]}"
    )
    assert load_config(path).model.interactions == [["a", "b"]]
    path.write_text("data: &data {train: *data, target: y}")
    assert "the alias *data has no anchor" in get_error_message(path)
    path.write_text("data: {train: a.csv, target: y}\n---\nmodel: {rounds: 1}")
    assert "line 2: a config holds one YAML document" in get_error_message(path)


@pytest.mark.parametrize("key", ["output", "run.log", "run.checkpoint"])
def test_written_path_must_not_name_a_directory(key):
    assert "names a directory" in get_error_message({"data": DATA}, f"{key}=results/")


@pytest.mark.parametrize("key", ["model.early_stopping_rounds", "run.team_size", "model.seed"])
def test_integer_over_64_bits_is_rejected(key):
    assert f"{key} should be less" in get_error_message({"data": DATA}, f"{key}={10**20}")


@pytest.mark.parametrize("argument", ["model.base_score=-1e300", "model.class_weight={a: 5e-324}"])
def test_value_that_overflows_in_training_is_rejected(argument):
    assert f"{argument.partition('=')[0]} should" in get_error_message({"data": DATA}, argument)


def test_parent_reference_is_collapsed_unless_the_directory_is_a_symlink(tmp_path):
    directory = tmp_path / "project" / "configs"
    directory.mkdir(parents=True)
    (directory / "job.yaml").write_text("data: {train: ../data/*.csv, target: y}\noutput: ../model.json")
    config = load_config(directory / "job.yaml")
    assert config.data.train == [f"{tmp_path}/project/data/*.csv"]
    assert config.output == tmp_path / "project" / "model.json"
    (tmp_path / "link").symlink_to(directory)
    assert load_config(tmp_path / "link" / "job.yaml").output.resolve() == config.output
