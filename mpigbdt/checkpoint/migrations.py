"""The rules for resuming the checkpoints and finished models of earlier releases.

Release 0.1 (commit 4ebe33b), called v1 here, had fixed defaults, fewer trials and another data hash, and its
header has no `job`. Before header version 3, which includes commit fa11a1a, some data was parsed differently
and copies of a row were held out independently.
"""

import glob
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from mpigbdt.boosting.state import Choices
from mpigbdt.checkpoint.compatibility import (
    build_data_hash,
    find_data_differences,
    find_settings_incompatibility,
    format_data_differences,
)
from mpigbdt.dataset.feature_subset import FeatureSubset
from mpigbdt.dataset.schema import Schema
from mpigbdt.dataset.table import SparseRows, Table
from mpigbdt.errors import InputError
from mpigbdt.io.duplicates import DUPLICATES_TAG
from mpigbdt.io.hashes import allreduce_digest, get_non_feature_columns, hash_columns_by_index
from mpigbdt.model.migrations import V1_DEFAULTS
from mpigbdt.model.model import Model
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.threads import ThreadPool
from mpigbdt.selection import defaults, trials

HEADER_VERSION = 3  # Earlier releases wrote none. Increment it when any data is parsed differently.
V1_TRIAL_SCORES_KEY = "best"

_V1_MIN_ROWS_FOR_TRIALS = 1_000
_V1_FINGERPRINT_LENGTH = 32  # The current fingerprint has 24 hexadecimal digits.
_V1_HASH_PATTERN = re.compile(f"[0-9a-f]{{{_V1_FINGERPRINT_LENGTH}}}")
_DENSIFIED_BLOCK_COLUMNS = 256


def migrate_choices(header: Mapping[str, Any], saved_model: Model, requested_model: Model) -> Model:
    """Return `saved_model` with a choice for each `auto` setting that was fixed in its release.

    `header` is the value of the checkpoint's key `checkpoint`.
    """
    if "job" not in header:
        return apply_v1_defaults(saved_model, requested_model)
    if header.get("version") != HEADER_VERSION:
        return apply_v1_defaults(saved_model, requested_model, ["early_stopping_min_delta"])
    return saved_model


def apply_v1_defaults(
    saved_model: Model, requested_model: Model, keys: Collection[str] = V1_DEFAULTS
) -> Model:
    """Return `saved_model` with the fixed defaults of release 0.1 for `keys` as its choices for `auto`.

    Resuming keeps a saved model's choices, so the job finishes with the values that it began with.
    """
    v1_choices = {
        key: getattr(saved_model.settings, key)
        for key in requested_model.chosen
        if key in keys and getattr(saved_model.settings, key) == V1_DEFAULTS[key]
    }
    return replace(saved_model, chosen=saved_model.chosen | v1_choices)


def plan_v1_trials(model: Model, row_count: int) -> list[Choices]:
    """Return the trials of release 0.1, in the form of `selection.trials.plan_trials`."""
    if not _V1_MIN_ROWS_FOR_TRIALS <= row_count < defaults.TRIAL_ROW_COUNTS.stop:
        return []
    changes = trials.expand_alternatives(model, trials.get_base_alternatives(model, row_count))
    return [{}, *changes] if changes else []


def check_parsing_unchanged(
    header: Mapping[str, Any], saved_model: Model, requested_model: Model, path: Path
) -> None:
    """Raise `InputError` if the checkpoint at `path` has an earlier `header` and only its data differs.

    The same files may then be parsed differently, so the job must not discard the checkpoint and restart.
    """
    if header.get("version") == HEADER_VERSION:
        return
    differences = find_data_differences(saved_model, requested_model)
    if not differences or find_settings_incompatibility(saved_model, requested_model):
        return
    remedy_start = "Apply the changes in parentheses, finish" if all(differences.values()) else "Finish"
    raise InputError(
        f"cannot resume {path}: it is from an earlier release, and the data has changed or is "
        f"now read differently: {format_data_differences(differences)}. "
        f"{remedy_start} with that release, or delete the file to start afresh."
    )


def read_stored_data_hashes(checkpoint_path: Path) -> list[str]:
    """Return the data hashes in `checkpoint_path` and in its backups, without parsing the files."""
    backup_paths = checkpoint_path.parent.glob(f"{glob.escape(checkpoint_path.stem)}.old*.json")
    data_hashes = []
    for path in [checkpoint_path, *backup_paths]:
        with suppress(OSError):  # `CheckpointStore.read_state` reports it.
            data_hashes += re.findall(rb'"data_hash": *"([-./\w]*)"', path.read_bytes())
    return [data_hash.decode() for data_hash in data_hashes]


def is_v1_data_hash(data_hash: str) -> bool:
    """Return whether `data_hash` has the format of release 0.1."""
    return bool(_V1_HASH_PATTERN.match(data_hash))


def compute_v1_data_hash(
    tables: Sequence[Table],
    requested_model: Model,
    valid_fraction: float | None,
    comm: Communicator,
    pool: ThreadPool,
) -> str:
    """Return the data hash of release 0.1 for the training and validation `tables`. This is collective."""
    if DUPLICATES_TAG in requested_model.data_hash:  # `split_by` then groups copies, and is not a column.
        tables = [replace(table, split_by=None) for table in tables]
    fingerprints = [compute_v1_fingerprint(table, requested_model.schema, comm, pool) for table in tables]
    valid_fingerprint = fingerprints[1] if len(fingerprints) > 1 else None
    return build_data_hash(fingerprints[0], valid_fingerprint, valid_fraction)


def compute_v1_fingerprint(table: Table, schema: Schema, comm: Communicator, pool: ThreadPool) -> str:
    """Return release 0.1's fingerprint of `table`, which also hashes sparse zeros. This is collective."""
    features = table.columns
    column_hashes = hash_columns_by_index(get_non_feature_columns(table), 0, table.row_ids, pool)
    for feature_indices in batched(range(len(schema.features)), _DENSIFIED_BLOCK_COLUMNS, strict=False):
        if isinstance(features, SparseRows):
            columns = list(FeatureSubset(feature_indices, features.width).take(features).to_dense())
        else:
            columns = [features[index] for index in feature_indices]
        column_hashes += hash_columns_by_index(columns, len(column_hashes), table.row_ids, pool)
    levels = [feature.levels for feature in schema.features]
    return allreduce_digest(column_hashes, [levels, schema.classes], comm)[:_V1_FINGERPRINT_LENGTH]


def has_ungrouped_duplicates(saved_model: Model, requested_model: Model) -> bool:
    """Return whether `saved_model` held out copies of a row independently, which a new job would group."""
    return DUPLICATES_TAG in requested_model.data_hash and DUPLICATES_TAG not in saved_model.data_hash
