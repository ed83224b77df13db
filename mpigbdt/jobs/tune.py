"""The `tune` job: searches the settings that are `auto`, and mixes the best fits into one model."""

import time

import yaml
from pydantic import TypeAdapter, ValidationError

from mpigbdt.config import Config
from mpigbdt.config.field_types import Duration
from mpigbdt.errors import InputError
from mpigbdt.jobs.binning import bin_group_tables, create_scheduler, log_initial_choices
from mpigbdt.jobs.resume import load_start_state
from mpigbdt.jobs.train import get_saved_fits, load_job, make_job_callbacks, open_model_job, start_pool
from mpigbdt.model.model import Model
from mpigbdt.model.summary import format_value
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.selection import defaults
from mpigbdt.selection.choices import apply_choices
from mpigbdt.selection.fits import FitRunner
from mpigbdt.selection.tuning import DEFAULT_TRIAL_COUNT, GENERATION_SIZE, Tuner

_MAX_TRIAL_COUNT = 10_000


def run_tuning(
    config: Config, trial_count: int | None, duration: str | float | None, comm: Communicator
) -> Model:
    """Tune the model of `config`, write it to `config.output`, and return it. This is collective.

    The search ends after `trial_count` trials, or after about `duration`, which is in seconds if a number.
    """
    seconds = _parse_duration(duration)
    deadline = None if seconds is None else time.monotonic() + seconds
    if trial_count is not None and not 1 <= trial_count <= _MAX_TRIAL_COUNT:
        raise InputError(f"--trials should be from 1 to {_MAX_TRIAL_COUNT:,}, not {trial_count}")
    if config.model.init_model:
        raise InputError(
            f"model.init_model is {config.model.init_model}, but `tune` mixes new models and cannot add "
            "rounds to it: remove model.init_model, or use `train`"
        )
    command = f"tune --trials {trial_count} --time {seconds}"
    if trial_count is None and deadline is None:
        trial_count = DEFAULT_TRIAL_COUNT
    model_settings = config.model.model_copy(update={"early_stopping_rounds": None})
    config = config.model_copy(update={"model": model_settings})
    with open_model_job(config, command, comm, "tune") as job, start_pool(config, comm) as pool:
        checkpointer = job.checkpointer
        tables, requested_model = load_job(config, comm, pool)
        requested_model = apply_choices(requested_model, defaults.choose_for_trials(config.model))
        state = load_start_state(checkpointer, tables, requested_model, config, comm, pool)
        log_initial_choices(state, tables[0], comm)
        scheduler = create_scheduler(tables, state.model, config, GENERATION_SIZE, checkpointer, comm, pool)
        dataset = bin_group_tables(tables, state.model, config, scheduler, pool, is_tuning=True).binned
        assert dataset
        callbacks = make_job_callbacks(config, checkpointer, comm)
        saved_fits = get_saved_fits(checkpointer)
        fit_runner = FitRunner(dataset, config.data.valid_fraction, callbacks, saved_fits=saved_fits)
        state = fit_runner.run_trials(state, dataset.make_full_subset(), scheduler)
        finished_results = checkpointer.store.finished_results if checkpointer else []
        on_fit_finished = checkpointer.finish_fit if checkpointer else lambda: None
        tuner = Tuner(fit_runner, scheduler, state, finished_results, on_fit_finished)
        model = tuner.tune_model(trial_count, deadline)
        job.save_output(model)
    return model


def _parse_duration(duration: str | float | None) -> float | None:
    """Return `duration` in seconds, or None if it is None. Raise `InputError` if it is invalid."""
    try:
        return TypeAdapter[float | None](Duration | None).validate_python(duration)
    except ValidationError:
        raise InputError(f"--time should be a duration such as 90s, 30m or 1h30m, not {duration!r}") from None


def format_trial_table(model: Model) -> list[str]:
    """Format `model.trials` as the lines of a table, followed by the best trial's settings as YAML."""
    best_trial = model.trials[0]
    setting_keys = list(best_trial["settings"])
    rows = [["trial", best_trial["metric"], "first fold", "weight", *setting_keys]]
    for trial in model.trials:
        score_cells = [
            "-" if trial[key] is None else format_value(trial[key]) for key in ("score", "first_fold")
        ]
        weight_cell = f"{trial['weight']:.2f}" if trial["weight"] else ""
        setting_cells = [format_value(trial["settings"][key]) for key in setting_keys]
        rows.append([str(trial["trial"]), *score_cells, weight_cell, *setting_cells])
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table_lines = ["  ".join(map(str.ljust, row, column_widths, strict=True)).rstrip() for row in rows]
    return [*table_lines, "", yaml.safe_dump({"model": best_trial["settings"]}, sort_keys=False).rstrip()]
