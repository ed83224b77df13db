"""Checks that all ranks of a job have the same command and config."""

import os
from typing import Any

from mpigbdt.config import Config, NamedObject
from mpigbdt.errors import InputError
from mpigbdt.parallel.communicator import Communicator

_PER_RANK_KEYS = ("run.threads", "run.time_limit", "run.checkpoint_every")
_PATH_LIST_KEYS = ("data.train", "data.valid")
_PATH_KEYS = ("model.init_model", "output", "run.checkpoint", "run.log")


def check_same_job(config: Config, command: str, comm: Communicator) -> None:
    """Raise `InputError` if any rank's `config` or `command` differs from rank 0's. This is collective."""
    if comm.size == 1:
        return
    sections = config.model_dump(mode="json")
    local_values = {"the command": command, "output": sections.pop("output")}
    for section_name, section in sections.items():
        local_values |= {f"{section_name}.{key}": value for key, value in section.items()}
    local_directory = os.getcwd()
    master_values, master_directory = comm.broadcast((local_values, local_directory))
    differences = [
        f"{key} is {master_values[key]!r} on rank 0 and {value!r} on rank {comm.rank}"
        for key, value in local_values.items()
        if key not in _PER_RANK_KEYS
        and _normalize_paths(key, value) != _normalize_paths(key, master_values[key])
    ]
    # Every rank opens the master's paths, so a relative path needs the same working directory.
    relative_path_keys = [
        key
        for key, sources in zip(_PATH_LIST_KEYS, (config.data.train, config.data.valid), strict=True)
        if not all(isinstance(source, NamedObject) or os.path.isabs(source) for source in sources)
    ]
    if relative_path_keys and os.path.realpath(master_directory) != local_directory:
        differences.append(
            f"{relative_path_keys[0]} is a relative path, from {master_directory} on rank 0 "
            f"and {local_directory} on rank {comm.rank}"
        )
    if first_report := next(filter(None, comm.allgather("; ".join(differences))), ""):
        raise InputError(
            f"the ranks were given different jobs: {first_report}. Give all ranks one config, which names "
            "all the data. In Python, `comm=MPI.COMM_SELF` trains a model on each rank."
        )


def add_missing_validation_table(config: Config, comm: Communicator) -> Config:
    """Return `config` with an empty in-memory validation table if only other ranks passed one.

    This is collective.
    """
    local_names = [source for source in config.data.valid if isinstance(source, NamedObject)]
    all_names = [name for rank_names in comm.allgather(local_names) for name in rank_names]
    if not all_names or config.data.valid:
        return config
    data = config.data.model_copy(update={"valid": [NamedObject(all_names[0], None)]})
    return config.model_copy(update={"data": data})


def _normalize_paths(key: str, value: Any) -> Any:
    """Return the `value` of the setting `key`, with any paths in canonical form for comparison."""
    if key in _PATH_LIST_KEYS:
        return [os.path.realpath(path) for path in value]
    return os.path.realpath(value) if key in _PATH_KEYS and value else value
