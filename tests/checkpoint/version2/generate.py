"""Write this directory's tables, models, checkpoints and expected results from jobs.yaml.

It must import the package of commit fa11a1a, whose files the fixtures stand for:

    git worktree add /tmp/fa11a1a fa11a1a
    PYTHONPATH=/tmp/fa11a1a python tests/checkpoint/version2/generate.py
"""

# The imports name modules of that commit, which the sorter does not find in this tree.
# ruff: noqa: I001

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import yaml
from sklearn.datasets import load_svmlight_file

import mpigbdt
from mpigbdt.boosting.booster import Booster
from mpigbdt.boosting.checkpoints import CheckpointCallback
from mpigbdt.boosting.fits import Fits

ROW_COUNT = 400
PREDICTED_ROW_COUNT = 40
WIDE_COLUMN_COUNT = 150_000
CHECKPOINT_ROUND = 3


def write_tables() -> None:
    """Write table.csv, which has a target for each objective, and wide.svm."""
    random = np.random.default_rng(0)
    length, width, depth = random.uniform(0.5, 2, (3, ROW_COUNT)).round(3)
    store, region = random.integers(0, [[36], [4]], (2, ROW_COUNT))
    day = random.integers(0, 700, ROW_COUNT)
    noise = random.normal(size=(4, ROW_COUNT))
    signal = 2 * length + region % 2 - width
    table = pd.DataFrame(
        {
            "length": length,
            "width": width,
            "depth": np.where(random.random(ROW_COUNT) < 0.1, np.nan, depth),
            "store": [f"store_{index}" for index in store],
            "region": np.array(["north", "east", "south", "west"])[region],
            "date": np.datetime64("2023-01-01") + day,
            "amount": (signal + noise[0]).round(3),
            "score": (2 * length / width + 2 * (day % 7 > 4) + store % 3 + 0.3 * noise[1]).round(3),
            "count": random.poisson(length),
            "grade": np.array(["low", "medium", "high"])[np.digitize(signal + noise[2], [1, 2.5])],
            "flag": np.where(signal + noise[3] > 2, "yes", "no"),
            "duration": (0.1 + random.exponential(1 / length)).round(3),
            "event": (random.random(ROW_COUNT) < 0.7).astype(int),
        }
    )
    table.to_csv("table.csv", index=False)
    lines = [
        f"{row.amount} 3:{row.length} {1000 + index}:1 {WIDE_COLUMN_COUNT}:{row.width}\n"
        for index, row in zip(store, table.itertuples(), strict=True)
    ]
    Path("wide.svm").write_text("".join(lines))


def get_stage(model: mpigbdt.Model, title: str, results: list[dict[str, Any]], command: str) -> str | None:
    """Return the stage of the fit that `model` is from, or None if no earlier fit of the stage has ended."""
    if command == "cv" and not results:
        return None
    for key in model.history:
        if match := re.fullmatch(r"trial \d+ fold (-?\d+) rounds \d+", key):
            stage = {"0": "first_fold", "-1": "final_fits"}.get(match[1], "other_folds")
            has_finished_fit = any(f" fold {match[1]} " in result["name"] for result in results)
            return stage if has_finished_fit else None
    if model.settings.rounds != "auto":
        return "refit" if "rounds" in model.chosen else "fixed_rounds"
    if "fold 1" not in model.history:
        return None
    if title == "Searching":
        return "search"
    return "trials" if any(model.history["trials"].values()) else None


def run_job(name: str, job: dict[str, Any]) -> Any:
    """Run `job` to its end, and save the checkpoint that a stop in each of its stages would leave."""
    command = job.get("command", "train")
    pending_stages = set(job["checkpoints"])
    fit = Fits.fit
    titles = []

    def record_title(
        fits: Fits, start: Any, rows: Any, params: Any, title: str = "Training", *rest: Any
    ) -> Any:
        titles.append(title)
        return fit(fits, start, rows, params, title, *rest)

    def save_checkpoint(callback: CheckpointCallback, booster: Booster) -> None:
        if booster.rounds != CHECKPOINT_ROUND:
            return
        stage = get_stage(booster.model(), titles[-1], callback.file.results, command)
        if stage in pending_stages:
            pending_stages.remove(stage)
            callback.file.write(booster.model())
            shutil.copy(callback.file.path, f"{name}.{stage}.checkpoint.json")

    with (
        TemporaryDirectory() as output_directory,
        patch.object(Fits, "fit", record_title),
        patch.object(CheckpointCallback, "after_round", save_checkpoint),
    ):
        config = job["config"] | {"output": f"{output_directory}/model.json", "run": {"threads": 1}}
        result = getattr(mpigbdt, command)(config, **job.get("arguments", {}))
    assert not pending_stages, f"{name} did not reach the stages {pending_stages}"
    return result


def compute_expected_results(model: mpigbdt.Model, data_path: str) -> dict[str, Any]:
    """Return the outputs of `model` for the first PREDICTED_ROW_COUNT rows of `data_path`."""
    if model.schema.is_wide:
        table = load_svmlight_file(data_path, zero_based=False)[0][:PREDICTED_ROW_COUNT]
    else:
        table = pd.read_csv(data_path, nrows=PREDICTED_ROW_COUNT)
    results = {"raw": model.predict(table, raw=True), "prediction": model.predict(table)}
    if model.settings.objective in ("cox", "aft"):
        results["survival"] = model.survival(table, [0.5, 2.0])
    return {key: values.tolist() for key, values in results.items()}


def main() -> None:
    write_tables()
    for name, job in yaml.safe_load(Path("jobs.yaml").read_text()).items():
        result = run_job(name, job)
        if job.get("command") == "cv":
            expected = {
                "folds": result.folds,
                "rounds": result.rounds,
                "fold": result.fold.tolist(),
                "predictions": result.predictions.tolist(),
            }
        else:
            result.save(f"{name}.model.json")
            model = mpigbdt.load(f"{name}.model.json")
            expected = compute_expected_results(model, job["config"]["data"]["train"])
        Path(f"{name}.expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with chdir(Path(__file__).parent):
        main()
