"""Loads the training and validation tables, with a slice of the rows on each rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from mpigbdt.config import Config, DataSettings, NamedObject, ReadSettings
from mpigbdt.dataset.numbered_names import MAX_NAMED_COLUMNS
from mpigbdt.dataset.schema import OFFSET_ROLES, Schema
from mpigbdt.dataset.table import Table
from mpigbdt.errors import InputError
from mpigbdt.io.duplicates import DUPLICATES_TAG, find_duplicate_groups
from mpigbdt.io.formats.dialect import DialectHints
from mpigbdt.io.formats.libsvm import LibsvmFile
from mpigbdt.io.hashes import compute_fingerprint
from mpigbdt.io.labels import RowCounts
from mpigbdt.io.paths import expand_patterns
from mpigbdt.io.row_sample import draw_row_sample
from mpigbdt.io.schema.extension import check_constraint_indices, extend_schema, match_targets
from mpigbdt.io.schema.imported import adopt_columns, number_default_features
from mpigbdt.io.schema.inference import SchemaInference
from mpigbdt.io.schema.roles import plan_columns
from mpigbdt.io.schema.scan import TableScan
from mpigbdt.io.sources.base import TableSource
from mpigbdt.io.sources.files import FileSource
from mpigbdt.io.sources.frames import FrameSource
from mpigbdt.io.summary import format_row_summary, format_schema_summary
from mpigbdt.io.table_builder import TableBuilder
from mpigbdt.io.table_reader import TableReader
from mpigbdt.objectives.registry import infer_objective_from_config
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.job_log import log_for_job
from mpigbdt.parallel.memory import check_memory_limit, estimate_min_table_bytes
from mpigbdt.parallel.threads import ThreadPool


@dataclass
class TrainingData:
    """This rank's slices of the training and validation tables, with the facts that all ranks share."""

    schema: Schema
    objective: str  # It is never `auto`.
    summary_lines: list[str]  # The description of the data for the user.
    row_counts: RowCounts
    train: Table
    fingerprint: str = ""  # The hash of the training table.
    valid_row_count: int = 0
    valid: Table | None = None
    valid_fingerprint: str = ""  # It is empty without `data.valid`.
    entry_count: int | None = None  # Of both tables on all ranks, approximately. It is None for dense tables.


def load_training_data(
    config: Config, comm: Communicator, pool: ThreadPool, keep: bool = True
) -> TrainingData:
    """Read `data.train` and `data.valid`, and infer or extend their schema. This is collective.

    If `keep` is false, every row is validated, but the tables stay empty and the summary is not logged.
    """
    data = config.data
    if comm.is_master and not any(isinstance(path, NamedObject) for path in data.valid):
        expand_patterns(data.valid)  # This reports a wrong path before the training data is read.
    init_model = config.model.init_model
    if isinstance(init_model, NamedObject):
        training_data = _load_with_initial_schema(config, init_model.value.schema, comm, pool, keep)
    else:
        training_data = _load_with_inferred_schema(config, comm, pool, keep)
    if keep:
        log_for_job(comm, "\n".join(training_data.summary_lines))
    if data.valid:
        _add_validation_table(training_data, data, comm, pool, keep)
    if keep:
        pa.default_memory_pool().release_unused()
        schema = training_data.schema
        training_data.fingerprint = compute_fingerprint(training_data.train, schema, comm, pool)
        if training_data.valid is not None:
            training_data.valid_fingerprint = compute_fingerprint(training_data.valid, schema, comm, pool)
        duplicate_groups = find_duplicate_groups(training_data.train, comm)
        if duplicate_groups is not None:
            training_data.train.split_by = duplicate_groups
            training_data.fingerprint += DUPLICATES_TAG
    return training_data


def _load_with_inferred_schema(
    config: Config, comm: Communicator, pool: ThreadPool, stores_rows: bool
) -> TrainingData:
    """Read `data.train`, and infer its schema and any unset objective. This is collective."""
    data = config.data
    explicit_objective = config.model.explicit_objective
    objective = infer_objective_from_config(explicit_objective, data.event is not None)
    hints = DialectHints(frozenset(target.strip() for target in data.targets if isinstance(target, str)))
    source = _create_source(data.train, data, hints, None, comm, pool)
    plan = plan_columns(config, source, pool.size)
    source.sampled_rows = draw_row_sample(source, plan.roles, data.sample_fraction, comm)
    entry_capacity = _plan_storage(source, len(plan.feature_names), plan.is_sparse, stores_rows, comm)
    if stores_rows and not plan.is_sparse and source.sampled_rows is None:
        source.prepare_columns([*dict.fromkeys([*plan.roles.values(), *plan.feature_names])])
    scan = TableScan(source, plan, data, objective, comm, pool, stores_rows, entry_capacity)
    inference = SchemaInference(scan, data, objective, comm)
    summary_lines = [
        *format_row_summary("Training data", source, scan.row_counts),
        *format_schema_summary(inference.schema, inference.id_names, inference.exclusion_reasons),
    ]
    if explicit_objective is None:
        summary_lines.append(f"  objective: auto chose {inference.objective}")
    return TrainingData(
        inference.schema,
        inference.objective,
        summary_lines,
        scan.row_counts,
        scan.build_table(inference.schema, inference.objective),
        entry_count=round(source.entry_count * data.sample_fraction) if plan.is_sparse else None,
    )


def _load_with_initial_schema(
    config: Config, schema: Schema, comm: Communicator, pool: ThreadPool, stores_rows: bool
) -> TrainingData:
    """Read `data.train` with the features and classes of `model.init_model`. This is collective."""
    data = config.data
    objective = config.model.objective
    if schema.imported_from:
        schema = _adopt_training_columns(config, schema, comm, pool)
    source = open_source(data.train, schema, data, comm, pool)
    plan = match_targets(plan_columns(config, source), schema, comm)
    check_constraint_indices(config.model, schema, source)
    schema = replace(extend_schema(schema, source, plan, data, comm), imported_from=None)
    is_sparse = plan.is_sparse and not schema.non_numeric_features and not schema.absent_is_missing
    if schema.is_wide and schema.absent_is_missing:
        raise InputError(
            f"model.init_model has {len(schema.features):,} features, too many to train with XGBoost's rule "
            f"that an omitted entry is missing: the limit is {MAX_NAMED_COLUMNS:,}"
        )
    schema_with_all_roles = replace(schema, roles=plan.roles)
    source.sampled_rows = draw_row_sample(source, plan.roles, data.sample_fraction, comm)
    table, row_counts = _read_table(
        source, schema_with_all_roles, objective, data, is_sparse, stores_rows, comm
    )
    summary_lines = list(format_row_summary("Training data", source, row_counts))
    entry_count = round(source.entry_count * data.sample_fraction) if is_sparse else None
    return TrainingData(schema, objective, summary_lines, row_counts, table, entry_count=entry_count)


def _adopt_training_columns(config: Config, schema: Schema, comm: Communicator, pool: ThreadPool) -> Schema:
    """Return the imported `schema` with the column names and roles of `data.train`. This is collective."""
    data = config.data
    source = _create_source(data.train, data, build_dialect_hints(schema), None, comm, pool)
    plan = plan_columns(config, source)
    if schema.is_wide or isinstance(source.files[0], LibsvmFile):
        # These are read by position. A role may come from a side file, which has no column in the schema.
        offset_roles = {role: plan.roles[role] for role in OFFSET_ROLES if role in plan.roles}
        return replace(number_default_features(schema), roles=schema.roles | offset_roles)
    return adopt_columns(schema, source.files[0], plan.feature_names, plan.model_roles)


def build_dialect_hints(schema: Schema) -> DialectHints:
    """Return the names and categories of `schema`, which help to distinguish a header from a data row."""
    feature_levels = (feature.levels for feature in schema.non_numeric_features.values())
    categories = frozenset(schema.classes).union(*schema.target_classes, *feature_levels)
    return DialectHints(frozenset(() if schema.is_wide else schema.feature_names), categories)


def open_source(
    paths: Sequence[str], schema: Schema, settings: ReadSettings, comm: Communicator, pool: ThreadPool
) -> TableSource:
    """Open the files or the in-memory table in `paths` for an existing `schema`. This is collective."""
    return _create_source(paths, settings, build_dialect_hints(schema), schema, comm, pool)


def _create_source(
    paths: Sequence[str],
    settings: ReadSettings,
    hints: DialectHints,
    schema: Schema | None,
    comm: Communicator,
    pool: ThreadPool,
) -> TableSource:
    """Return a `FrameSource` if `paths` holds an in-memory table, and otherwise a `FileSource`."""
    if paths and isinstance(paths[0], NamedObject):
        return FrameSource(paths[0], settings, schema, comm, pool)
    return FileSource(paths, settings, hints, schema, comm, pool)


def _add_validation_table(
    training_data: TrainingData, data: DataSettings, comm: Communicator, pool: ThreadPool, stores_rows: bool
) -> None:
    """Read `data.valid`, and add its table, counts and summary to `training_data`. This is collective."""
    source = open_source(data.valid, training_data.schema, data, comm, pool)
    is_sparse = training_data.entry_count is not None
    training_data.valid, row_counts = _read_table(
        source, training_data.schema, training_data.objective, data, is_sparse, stores_rows, comm
    )
    if training_data.entry_count is not None:
        training_data.entry_count += source.entry_count
    summary_lines = list(format_row_summary("Validation data", source, row_counts))
    if stores_rows:
        log_for_job(comm, "\n".join(summary_lines))
    training_data.summary_lines += summary_lines
    training_data.valid_row_count = row_counts.kept_count


def _read_table(
    source: TableSource,
    schema: Schema,
    objective: str,
    data: DataSettings,
    is_sparse: bool,
    stores_rows: bool,
    comm: Communicator,
) -> tuple[Table, RowCounts]:
    """Return this rank's rows of `source`, read by `schema`, and the global row counts. This is collective.

    The table is empty unless `stores_rows` is true.
    """
    feature_names = schema.feature_names
    reader = TableReader(source, schema, data, comm, objective=objective, allows_sparse=is_sparse)
    entry_capacity = _plan_storage(source, len(feature_names), is_sparse, stores_rows, comm)
    row_capacity = source.row_capacity if stores_rows else 0
    builder = TableBuilder(feature_names, reader.roles, row_capacity, entry_capacity, source.borrowed_columns)
    for table in reader:
        if stores_rows:
            builder.append_table(table)
    for warning in reader.finish():
        log_for_job(comm, f"warning: {warning}")
    row_counts = reader.row_filter.gather_counts(source.name, comm)
    return builder.build_table(row_counts.first_row_id, comm), row_counts


def _plan_storage(
    source: TableSource, feature_count: int, is_sparse: bool, stores_rows: bool, comm: Communicator
) -> int | None:
    """Return an estimate of the sparse entries that this rank will store, or None for a dense table.

    Raise `InputError` if the table cannot fit in memory. This is collective.
    """
    if not stores_rows:
        return 0 if is_sparse else None
    local_row_count = source.row_capacity
    entry_capacity = source.entry_count * local_row_count // max(source.row_count, 1) if is_sparse else None
    description = f"{source.name}, a table of {source.row_count:,} rows and {feature_count:,} features,"
    check_memory_limit(
        estimate_min_table_bytes(local_row_count, feature_count, entry_capacity), description, comm
    )
    return entry_capacity
