"""Gradient-boosted decision trees for MPI clusters.

Importing the package is quick and does not start MPI: each function imports what it needs.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpigbdt.errors import InputError, MpigbdtError, Stopped
from mpigbdt.extras import require_library
from mpigbdt.version import __version__ as __version__

if TYPE_CHECKING:
    from mpigbdt.boosting.user_callbacks import UserCallback
    from mpigbdt.config import Config
    from mpigbdt.estimators import Classifier as Classifier
    from mpigbdt.estimators import Ranker as Ranker
    from mpigbdt.estimators import Regressor as Regressor
    from mpigbdt.jobs.cv import CvResult
    from mpigbdt.model.model import Model
    from mpigbdt.parallel.communicator import Communicator

# The estimators are omitted, because `import *` would otherwise need scikit-learn.
__all__ = [
    "CvResult",
    "InputError",
    "Model",
    "MpigbdtError",
    "Stopped",
    "convert_params",
    "cv",
    "load",
    "train",
    "tune",
]

type ConfigSource = str | PathLike[str] | dict[str, Any]


def load(path: str | PathLike[str], *, classes: Sequence[Any] | None = None) -> Model:
    """Load a model file, a checkpoint, or a model of LightGBM or XGBoost. A corrupt file raises `InputError`.

    Those libraries store no class labels. `classes` gives them, in the order of the codes 0, 1, and so on.
    """
    from mpigbdt.model.loading import load_model

    return load_model(Path(path), classes)


def train(config: ConfigSource, comm: Any = None, callbacks: Sequence[UserCallback] = ()) -> Model:
    """Train from a config file or an equivalent dict, write the model to its `output`, and return it.

    This is collective. All ranks pass the same config, and each passes its local rows of an in-memory
    table. Every rank returns the model, or raises the exception that any rank raised.

    Args:
        comm: An mpi4py communicator. The default is the launcher's ranks, or else only this process.
        callbacks: Each is called after each round as `callback(round, metrics, model)`, and ends
            training by returning true.
    """
    from mpigbdt.jobs.train import run_training

    with _open_job(config, comm) as (job_config, job_comm):
        return run_training(job_config, job_comm, False, callbacks)


def cv(
    config: ConfigSource, folds: Any = 5, comm: Any = None, callbacks: Sequence[UserCallback] = ()
) -> CvResult:
    """Cross-validate a config. The other arguments are those of `train`, and every rank gets the result.

    `folds` is their number, an iterable of (train_indices, test_indices), or a scikit-learn splitter.
    Indices count the input rows of all ranks, from 0.
    """
    from mpigbdt.jobs.cv import cross_validate

    with _open_job(config, comm) as (job_config, job_comm):
        return cross_validate(job_config, folds, job_comm, True, callbacks)


def tune(
    config: ConfigSource, trials: int | None = None, time: str | float | None = None, comm: Any = None
) -> Model:
    """Search the settings that are `auto`, and write and return an ensemble of the best fits.

    The search ends after `trials`, by default 32, or after about `time`: seconds, or text such as "30m".
    The model's `trials` has the results. The other arguments are those of `train`.
    """
    from mpigbdt.jobs.tune import run_tuning

    with _open_job(config, comm) as (job_config, job_comm):
        return run_tuning(job_config, trials, time, job_comm)


def convert_params(
    params: Mapping[str, Any], source: str | None = None, errors: str = "raise"
) -> dict[str, Any]:
    """Return the `model` section that equals LightGBM's or XGBoost's `params`, with that library's defaults.

    A parameter whose effect differs here gets a warning. Those that concern only the runtime are left out.

    Args:
        source: "lightgbm" or "xgboost". By default it is detected from `params`, if they are unambiguous.
        errors: With "raise", a parameter that changes the model and has no equal here raises `InputError`.
            With "warn", it is dropped with a warning.
    """
    from mpigbdt.conversion.sources import convert_to_model_section

    return convert_to_model_section(params, source, errors)


@contextmanager
def _open_job(source: ConfigSource, comm: Any) -> Iterator[tuple[Config, Communicator]]:
    """Yield the loaded config and a communicator for `comm`, which propagates errors to all ranks."""
    from mpigbdt.jobs.agreement import add_missing_validation_table
    from mpigbdt.jobs.config_loading import load_config
    from mpigbdt.parallel.launch import create_communicator

    with closing(create_communicator(comm)) as job_comm, job_comm.propagate_errors():
        config = load_config(source if isinstance(source, dict) else Path(source))
        yield add_missing_validation_table(config, job_comm), job_comm


def __getattr__(name: str) -> Any:
    """Import a public class on first access, so that importing the package stays quick."""
    if name == "Model":
        from mpigbdt.model.model import Model

        return Model
    if name == "CvResult":
        from mpigbdt.jobs.cv import CvResult

        return CvResult
    if name in ("Regressor", "Classifier", "Ranker"):
        require_library("sklearn", "sklearn", "scikit-learn")
        from mpigbdt import estimators

        return getattr(estimators, name)
    raise AttributeError(f"module 'mpigbdt' has no attribute {name!r}")
