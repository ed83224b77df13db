"""Fixtures for the tests of binary formats."""

import pytest

from mpigbdt.io.formats import columns


@pytest.fixture
def create_file(data_files, monkeypatch):
    """Return a collective function that calls `writer(path, *arguments)` on the master and returns the path.

    Chunks are made small, so that a short table has several.
    """
    monkeypatch.setattr(columns, "compute_chunk_row_count", lambda _: 5)

    def call_writer(writer, *arguments):
        path = data_files.save(b"")
        if data_files.comm.is_master:
            writer(path, *arguments)
        return data_files.comm.broadcast(path)

    return call_writer
