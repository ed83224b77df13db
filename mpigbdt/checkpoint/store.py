"""Checkpoint files: finding the one that a job can resume, replacing it atomically, and deleting it.

A checkpoint is a model file with the extra key `checkpoint`, whose value is called the header here.
"""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mpigbdt import files
from mpigbdt.boosting.state import TrainingState
from mpigbdt.checkpoint import migrations
from mpigbdt.checkpoint.codec import decode_document, encode_state
from mpigbdt.checkpoint.compatibility import compute_job_digest, find_incompatibility, get_requested_settings
from mpigbdt.config import Config
from mpigbdt.errors import InputError
from mpigbdt.messages import log_message
from mpigbdt.model.file import read_document, write_model
from mpigbdt.model.model import Model
from mpigbdt.model.tree import Tree
from mpigbdt.model.tree_entries import serialize_tree
from mpigbdt.parallel.launchers import get_array_task_index

type JobKind = int | Literal["tune"]  # It is `TRAIN_JOB`, "tune", or the number of folds of `cv`.

TRAIN_JOB = 0

_RANDOM_TAG_BYTES = 4
_RANDOM_TAG_GLOB = "[0-9a-f]" * (2 * _RANDOM_TAG_BYTES)
_BACKUP_TAG_GLOB = "old[1-9]*"
_DIGEST_PREFIX_BYTES = 100  # The job digest is within this many bytes of the start of a file.


@dataclass(frozen=True)
class _ResumableCheckpoint:
    """A checkpoint file that is compatible with the job."""

    path: Path
    stamp: files.FileStamp
    header: dict[str, Any]
    state: TrainingState


class CheckpointStore:
    """One job's checkpoint, in a directory where other jobs may use the same file name.

    The default name is `model.checkpoint.json`. While another job has it, this one writes
    `model.checkpoint.TAG.json`. A job searches all such names, and deletes only its own.

    Attributes:
        path: The file that was last read or written, or else the default.
        output_path: The path of the job's finished model.
        output_stamp: The stamp of `output_path` when the job's first run began.
        finished_results: The results of the finished folds of `cv` or fits of `tune`.
        is_fit_finished: Whether `finished_results` already has the result of the stored state's fit.
        group_fit_documents: The encoded states of the groups other than the master's, by fit name.
    """

    def __init__(self, config: Config, job_kind: JobKind = TRAIN_JOB) -> None:
        """Derive the paths from `config`, which must have an `output`. This reads no checkpoint."""
        assert config.output
        self._job_kind = job_kind
        self._default_path = _get_default_path(config.output, config.run.checkpoint, job_kind)
        self._fallback_path = files.add_path_tag(self._default_path, os.urandom(_RANDOM_TAG_BYTES).hex())
        self.path = self._default_path
        self.output_path = config.output
        self.output_stamp = files.get_file_stamp(config.output)
        self.finished_results: list[Any] = []
        self.is_fit_finished = False
        self.group_fit_documents: dict[str, Any] = {}
        self._start_time = time.time()
        self._job_digest = ""
        self._owned_stamps: list[files.FileStamp] = []  # They identify the files that this job may replace.
        # Each tree is serialized once, because saves would otherwise become slower as the model grows.
        self._serialized_trees: list[bytes] = []
        self._first_tree: Tree | None = None

    def read_state(self, requested_model: Model) -> TrainingState | None:
        """Return the saved state for `requested_model`, and load its header into the attributes.

        If there is none, rename any file at the default path to a backup, and return None.
        """
        self._job_digest = compute_job_digest(requested_model)
        candidates = []
        rejection_reason = ""
        for path in self._list_paths():
            candidate = self._read_candidate(path, requested_model)
            if isinstance(candidate, _ResumableCheckpoint):
                candidates.append(candidate)
            elif path == self._default_path:
                rejection_reason = candidate
        if not candidates:
            if (
                rejection_reason
                and not get_array_task_index()
                and (backup_path := files.rename_to_backup(self._default_path))
            ):
                log_message(
                    f"Renamed the checkpoint {self._default_path} to {backup_path.name}, "
                    f"and starting afresh: {rejection_reason}."
                )
            return None
        requested_settings = get_requested_settings(requested_model)
        exact_matches = [
            candidate
            for candidate in candidates
            if get_requested_settings(candidate.state.model) == requested_settings
        ]
        newest = max(exact_matches or candidates, key=lambda candidate: candidate.stamp)
        self._owned_stamps = [candidate.stamp for candidate in exact_matches or [newest]]
        self.path = newest.path
        self.finished_results = newest.header.get("results", [])
        self.is_fit_finished = newest.header.get("fit_finished", False)
        self.group_fit_documents = newest.header.get("fits", {})
        self.output_stamp = newest.header.get("output_stamp", self.output_stamp)
        return newest.state

    def _list_paths(self) -> Iterator[Path]:
        """Yield the default path, and then the existing tagged paths and backups.

        In this order, a file that another job is renaming is not missed.
        """
        yield self._default_path
        escaped_name = Path(glob.escape(self._default_path.name))
        for tag_glob in (_RANDOM_TAG_GLOB, _BACKUP_TAG_GLOB):
            yield from self._default_path.parent.glob(files.add_path_tag(escaped_name, tag_glob).name)

    def _read_candidate(self, path: Path, requested_model: Model) -> _ResumableCheckpoint | str:
        """Return the checkpoint at `path` if the job can resume it, or else the reason, or "" for no file."""
        stamp = files.get_file_stamp(path)
        if stamp is None:
            return ""
        is_default_path = path == self._default_path
        try:
            with path.open("rb") as file:
                prefix = file.read(_DIGEST_PREFIX_BYTES)
            # A job array may have too many checkpoints to parse them all.
            if not is_default_path and b'{"job":' in prefix and self._job_digest.encode() not in prefix:
                return "it belongs to another job"
            document = read_document(path)
            state = decode_document(document, str(path), requested_model)
        except OSError as error:
            if is_default_path and not isinstance(error, FileNotFoundError):
                raise InputError(f"cannot read the checkpoint {path}: {error.strerror}") from None
            return ""
        except InputError as error:
            return str(error)
        header = document.get("checkpoint")
        if not isinstance(header, dict):
            return "it is a finished model"
        if header.get("folds", TRAIN_JOB) != self._job_kind:
            return "it is from another command, or another number of folds"
        state = state.with_model(migrations.migrate_choices(header, state.model, requested_model))
        if is_default_path:
            migrations.check_parsing_unchanged(header, state.model, requested_model, path)
        reason = self._find_rejection_reason(header, state.model, requested_model)
        return reason or _ResumableCheckpoint(path, stamp, header, state)

    def _find_rejection_reason(
        self, header: dict[str, Any], saved_model: Model, requested_model: Model
    ) -> str | None:
        """Return why the job cannot resume the checkpoint with `header` and `saved_model`, or None."""
        if self._job_kind == "tune":  # Its fits have their own rounds, which may exceed `model.rounds`.
            saved_model = replace(saved_model, trees=[])
        if reason := find_incompatibility(saved_model, requested_model):
            return reason
        # A change of `rounds` would invalidate finished folds, and in a job array it means another job.
        is_other_array_task = len({header.get("task"), get_array_task_index()} - {None}) > 1
        needs_same_request = self._job_kind != TRAIN_JOB or is_other_array_task
        if needs_same_request and get_requested_settings(saved_model) != get_requested_settings(
            requested_model
        ):
            return "it is from other settings"
        return None

    def write_state(self, state: TrainingState) -> None:
        """Replace the checkpoint with `state`, which must have a tree, and with the current attributes."""
        first_tree = state.model.trees[0]
        if first_tree is not self._first_tree:  # The next fit has begun.
            self._first_tree = first_tree
            self._serialized_trees = []
        model = encode_state(state)
        self._serialized_trees += [
            serialize_tree(tree) for tree in model.trees[len(self._serialized_trees) :]
        ]
        header = {
            "job": self._job_digest,
            "version": migrations.HEADER_VERSION,
            "rounds": model.rounds,
            "task": get_array_task_index(),
            "output_stamp": self.output_stamp,
            "folds": self._job_kind,
            "results": self.finished_results,
            "fit_finished": self.is_fit_finished,
            "fits": self.group_fit_documents,
        }
        with suppress(OSError):  # `cv` creates no directory until it needs one.
            self._default_path.parent.mkdir(parents=True, exist_ok=True)
        write_model(model, self._serialized_trees, self._default_path, self._commit_file, checkpoint=header)

    def _commit_file(self, temporary_path: Path, default_path: Path) -> None:
        """Rename `temporary_path` to `default_path`, or to the fallback path if another job has that.

        Then delete the job's previous checkpoint.
        """
        stamp = files.get_file_stamp(temporary_path)
        self.path = default_path
        if files.get_file_stamp(default_path) in self._owned_stamps:
            temporary_path.replace(default_path)
        elif not files.rename_if_absent(temporary_path, default_path):
            self.path = temporary_path.replace(self._fallback_path)
        self._delete_owned_files()
        self._owned_stamps = [stamp] if stamp else []

    def _delete_owned_files(self) -> None:
        """Delete the checkpoints that this job has resumed or written, ignoring errors."""
        for path in self._list_paths():
            if files.get_file_stamp(path) in self._owned_stamps:
                with suppress(OSError):
                    path.unlink()

    def delete_files(self) -> None:
        """Delete the job's checkpoint, and the temporary files that killed runs have left."""
        self._delete_owned_files()
        with suppress(OSError):  # The job has succeeded regardless.
            for path in (self._default_path, self.output_path):
                files.remove_partial_files(path, before=self._start_time)


def _get_default_path(output_path: Path, configured_path: Path | None, job_kind: JobKind) -> Path:
    """Return `configured_path`, or else a path beside `output_path`. A link to a file is resolved."""
    if job_kind == TRAIN_JOB:
        tag = "checkpoint"
    else:
        tag = "tune.checkpoint" if job_kind == "tune" else "cv.checkpoint"
    base_path = Path(output_path.name) if files.is_stream(output_path) else output_path
    # Compressing every checkpoint would slow training down.
    path = configured_path or files.add_path_tag(files.remove_compression_suffix(base_path), tag)
    return path.resolve() if path.is_symlink() and path.is_file() else path
