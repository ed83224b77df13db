"""Writes files atomically, so that each is complete or unchanged, even if several jobs use one name."""

import glob
import itertools
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpigbdt.errors import InputError, MpigbdtError

type FileStamp = list[int]  # It holds a file's mtime, inode and size, which a rename preserves.
type RenameFunction = Callable[[Path, Path], object]

_PARTIAL_NAME_TEMPLATE = ".{prefix}.{token}.partial"
_MAX_PREFIX_LENGTH = 50  # A partial file's name starts with this many characters of its target's name.
_TOKEN_BYTES = 6


def parse_output_path(text: str) -> Path:
    """Convert the name of an output file to a Path. Raise InputError if `text` names a directory.

    The check needs the text, since a Path drops a trailing slash.
    """
    if os.path.basename(text) in ("", ".", ".."):
        raise InputError(f"cannot write {text!r}: it names a directory; give the name of a file to write")
    return Path(text)


def check_writable(path: Path) -> None:
    """Create the parent directories of the output `path`, and raise InputError if it cannot be written."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a directory: give the name of a file to write")
        if not is_stream(path):
            directory = Path(os.path.realpath(path)).parent
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_not_an_input(output_path: Path | None, inputs: Iterable[Path | str]) -> None:
    """Raise InputError if `output_path` is among `inputs`, which are files, directories and globs."""
    if not output_path or not output_path.is_file():
        return
    for input_name in map(str, inputs):
        pattern = os.path.join(glob.escape(input_name), "**") if os.path.isdir(input_name) else input_name
        matches = (input_name, *glob.iglob(pattern, recursive=True))
        if any(os.path.exists(match) and output_path.samefile(match) for match in matches):
            raise InputError(
                f"{output_path} is an input of this command, and would be lost: choose another output"
            )


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, such as /dev/null, which a rename must never replace."""
    return path.is_char_device() or path.is_fifo() or str(path).startswith(("/dev/stdout", "/dev/fd/"))


@contextmanager
def write_atomically(path: Path, rename: RenameFunction = Path.replace) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, sync that file and `rename` it to `path`.

    A device or a pipe is yielded itself. An OSError other than a broken pipe becomes an MpigbdtError.
    """
    target_path = Path(os.path.realpath(path))  # Write through a symbolic link, as the shell does.
    partial_name = _PARTIAL_NAME_TEMPLATE.format(
        prefix=target_path.name[:_MAX_PREFIX_LENGTH], token=os.urandom(_TOKEN_BYTES).hex()
    )
    partial_path = target_path.with_name(partial_name)
    try:
        if is_stream(path):
            yield path
            return
        with _remove_on_termination(partial_path):
            yield partial_path
            _sync_to_disk(partial_path)
        with suppress(OSError):  # There may be no earlier file, or no modes on this file system.
            shutil.copymode(target_path, partial_path)
        rename(partial_path, target_path)
        with suppress(OSError):  # Some network file systems cannot sync a directory.
            _sync_to_disk(target_path.parent)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MpigbdtError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial_path.unlink()


@contextmanager
def _remove_on_termination(path: Path) -> Iterator[None]:
    """Delete `path` if SIGTERM or SIGHUP terminates the process during the block."""

    def remove_and_terminate(signal_number: int, frame: object) -> None:
        """Delete `path`, and then take the signal's default action."""
        with suppress(OSError):
            path.unlink()
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    fatal_signals = [
        signal_number
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in fatal_signals:
        signal.signal(signal_number, remove_and_terminate)
    try:
        yield
    finally:
        for signal_number in fatal_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def remove_partial_files(path: Path, before: float) -> None:
    """Remove the temporary files of killed writers of `path` whose mtime precedes the timestamp `before`."""
    target_path = Path(os.path.realpath(path))
    pattern = _PARTIAL_NAME_TEMPLATE.format(
        prefix=glob.escape(target_path.name[:_MAX_PREFIX_LENGTH]), token="??" * _TOKEN_BYTES
    )
    for partial_path in target_path.parent.glob(pattern):
        if partial_path.stat().st_mtime < before:
            partial_path.unlink()


def get_file_stamp(path: Path) -> FileStamp | None:
    """Return the mtime, inode and size that identify this version of `path`, or None if it is no file."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return [status.st_mtime_ns, status.st_ino, status.st_size]
    return None


def remove_compression_suffix(path: Path) -> Path:
    """Return the path of a model without a final .gz or .zst."""
    return path.with_suffix("") if path.suffix in (".gz", ".zst") else path


def add_path_tag(path: Path, tag: str) -> Path:
    """Return `path` with `tag` before the extension .json, such as model.TAG.json.gz for model.json.gz."""
    plain_name = remove_compression_suffix(path).name
    compression_suffix = path.name.removeprefix(plain_name)
    return path.with_name(f"{plain_name.removesuffix('.json')}.{tag}.json{compression_suffix}")


def rename_if_absent(source: Path, target: Path) -> bool:
    """Rename `source` unless `target` exists, and return whether it did. Of concurrent jobs, one succeeds."""
    try:
        target.hardlink_to(source)
    except OSError:  # The target exists, or this file system has no hard links.
        if target.exists():
            return False
        source.replace(target)
    source.unlink(missing_ok=True)
    return True


def rename_to_backup(path: Path) -> Path | None:
    """Rename `path` to the first unused name of NAME.old1.json, NAME.old2.json and so on.

    Return the new path, or None if `path` no longer exists.
    """
    try:
        for backup_number in itertools.count(1):
            backup_path = add_path_tag(path, f"old{backup_number}")
            with suppress(FileExistsError):
                backup_path.touch(exist_ok=False)  # This reserves the name against other jobs.
                break
        try:
            return path.replace(backup_path)
        except FileNotFoundError:
            backup_path.unlink()
            return None
    except OSError as error:
        raise MpigbdtError(f"cannot rename {path}: {error.strerror}") from None


def _sync_to_disk(path: Path) -> None:
    """Flush the file or directory `path` to its storage device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
