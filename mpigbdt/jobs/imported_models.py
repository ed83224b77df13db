"""Finds the label columns for a model of LightGBM or XGBoost, whose file does not name them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mpigbdt.dataset.schema import Schema, find_column, format_target_role
from mpigbdt.errors import InputError
from mpigbdt.io.formats.base import DataFile
from mpigbdt.io.formats.libsvm import LibsvmFile
from mpigbdt.io.schema.imported import adopt_columns
from mpigbdt.io.sources.base import validate_column_names
from mpigbdt.jobs.input_files import InputFiles
from mpigbdt.messages import format_count, format_name_list
from mpigbdt.model.loading import load_model
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job


@dataclass(frozen=True)
class LabelOptions:
    """The values of the command-line options that describe the labels, and the command's `usage` of those."""

    targets: Sequence[str] | None = None
    classes: str | None = None  # Commas separate the labels.
    group: str | None = None
    event: str | None = None
    usage: Literal["unused", "optional", "required"] = "unused"

    def get_columns(self) -> dict[str, str]:
        """Return the name or position of each column that an option sets, by role."""
        columns = {format_target_role(index): column for index, column in enumerate(self.targets or ())}
        other_columns = {"group": self.group, "event": self.event}
        return columns | {role: column for role, column in other_columns.items() if column is not None}


def load_model_for_files(
    path: Path, input_files: InputFiles, options: LabelOptions, passthrough_names: Sequence[str] = ()
) -> Model:
    """Load the model at `path`. An imported one takes the column names of `input_files`. This is collective.

    The columns in `passthrough_names` are not features, unless the model needs them.
    """
    model = load_model(path, None if options.classes is None else options.classes.split(","))
    schema = model.schema
    for role, column in options.get_columns().items():
        if not schema.imported_from:
            raise InputError(
                f"{_format_flag(role)} {column} is for imported models, but {path} names its columns"
            )
        if role not in schema.roles:
            raise InputError(
                f"{_format_flag(role)} {column} is not needed: {path} has the objective "
                f"{model.settings.objective} and {format_count(len(schema.targets), 'target')}"
            )
    if not schema.imported_from or not input_files.paths or schema.is_wide:
        return model
    file = input_files.open_first_file(model)
    if isinstance(file, LibsvmFile) or not file.names:
        return model
    validate_column_names(file)
    return replace(model, schema=_match_file(schema, file, options, passthrough_names, input_files.comm))


def _match_file(
    schema: Schema,
    file: DataFile,
    options: LabelOptions,
    passthrough_names: Sequence[str],
    comm: Communicator,
) -> Schema:
    """Return the imported `schema` with the features and roles that it has in `file`."""
    roles = {role: name for role, name in schema.roles.items() if name in file.names}
    for role, column in options.get_columns().items():
        is_position = column not in file.names and column.isascii() and column.removeprefix("-").isdigit()
        table_name = f"{_format_flag(role)}: {file.path}"
        roles[role] = file.names[find_column(int(column) if is_position else column, file.names, table_name)]
    non_feature_names = {*roles.values(), *file.index_names}
    candidates = [name for name in file.names if name not in non_feature_names]
    feature_count = len(schema.features)
    unkept_names = [name for name in candidates if name not in passthrough_names]
    if len(unkept_names) == feature_count and set(passthrough_names).isdisjoint(schema.feature_names):
        candidates = unkept_names
    elif not file.has_names and not roles and len(candidates) == len(schema.columns) > feature_count:
        roles["target"] = candidates.pop(schema.columns.index(schema.roles["target"]))
        log_for_job(comm, f"As in LightGBM, the target is {roles['target']!r}. --target sets another.")
    adopted_schema = adopt_columns(schema, file, candidates, roles)

    used_names = {*adopted_schema.feature_names, *roles.values()}
    unused_names = [name for name in adopted_schema.columns if name not in used_names]
    absent_roles = [role for role in schema.roles if role not in roles]
    if options.usage != "unused" and absent_roles == ["target"] and len(unused_names) == 1:
        roles["target"] = unused_names[0]
        log_for_job(comm, f"The target is {roles['target']!r}, the only column that is not a feature.")
    elif absent_roles and (options.usage == "required" or (options.usage == "optional" and unused_names)):
        flags = " and ".join(dict.fromkeys(map(_format_flag, absent_roles)))
        if len(schema.targets) > 1:  # LightGBM's multiclassova has a 0/1 target for each class.
            flags += f" once for each of its {len(schema.targets)} outputs, which have separate targets"
        problem = (
            f"an imported model does not name its labels: pass {flags}. Besides the features, "
            f"{file.path} has {format_name_list(unused_names) or 'no column'}"
        )
        if options.usage == "required" or "target" in roles:
            raise InputError(problem)
        log_for_job(comm, f"warning: {problem}.")
    return replace(adopted_schema, roles=schema.roles | roles)


def _format_flag(role: str) -> str:
    """Return the command-line option that names the column with `role`."""
    return f"--{role.partition('_')[0]}"
