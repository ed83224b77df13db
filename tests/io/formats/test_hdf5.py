"""HDF5 fill values, virtual datasets, links and open files."""

import h5py
import numpy as np
import pytest

from tests.support.data_files import raises_input_error

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 60
X = np.arange(ROW_COUNT) / 4
Y = np.arange(ROW_COUNT) + 0.5


@pytest.fixture
def create_hdf5(create_file):
    """Return a function that writes the target `y`, and calls `add_content` on the file."""

    def write(path, add_content):
        with h5py.File(path, "w") as file:
            file["y"] = Y
            add_content(file)

    return lambda add_content: create_file(write, add_content)


def test_cf_attributes_apply_in_plain_hdf5(data_files, create_hdf5):
    def add_content(file):
        file["x"] = np.array([*range(59), -1], "i2")
        file["x"].attrs.update({"scale_factor": 0.25, "_FillValue": np.int16(-1)})

    assert data_files.load(create_hdf5(add_content)).columns == {"x": [*X[:59], None]}


@pytest.mark.parametrize("chunks", [None, (8,)])
@pytest.mark.parametrize(("dtype", "fill_value"), [("f8", -999), ("i4", -1), ("f4", np.nan)])
def test_hdf5_fill_value_is_missing(data_files, create_hdf5, chunks, dtype, fill_value):
    def add_content(file):
        file.create_dataset("x", (ROW_COUNT,), dtype, chunks=chunks, fillvalue=fill_value)[:20] = range(20)

    assert data_files.load(create_hdf5(add_content)).columns == {"x": [*range(20), *[None] * 40]}


def test_unwritten_hdf5_elements_without_a_fill_value_are_rejected(data_files, create_hdf5):
    def add_content(file):
        file.create_dataset("chunked", (ROW_COUNT,), "f8", chunks=(8,))[:20] = 1
        file.create_dataset("contiguous", (ROW_COUNT,), "f8")
        file.create_dataset("x", data=X, chunks=(8,), fillvalue=0)

    path = create_hdf5(add_content)
    for name, other_name in [("chunked", "contiguous"), ("contiguous", "chunked")]:
        with raises_input_error(f"'/{name}' has elements that were never written"):
            data_files.load(path, ignore=other_name)
    assert data_files.load(path, ignore=["chunked", "contiguous"]).columns == {"x": X.tolist()}


def test_hdf5_virtual_datasets_need_their_sources(data_files, create_hdf5):
    source_name = create_hdf5(lambda file: None).name

    def create_virtual_file(file_name, name="y", mapped_count=ROW_COUNT, first_row=0, fill_value=None):
        def add_content(file):
            layout = h5py.VirtualLayout((ROW_COUNT,), "f8")
            source = h5py.VirtualSource(file_name, name, (first_row + mapped_count,))
            layout[:mapped_count] = source[first_row:] if first_row else source
            file.create_virtual_dataset("x", layout, fill_value)

        return create_hdf5(add_content)

    for file_name in (source_name, ".", f"/moved/{source_name}"):
        assert data_files.load(create_virtual_file(file_name)).columns == {"x": Y.tolist()}
    partial_path = create_virtual_file(source_name, mapped_count=50, first_row=10, fill_value=-1)
    assert data_files.load(partial_path).columns == {"x": [*Y[10:], *[None] * 10]}
    with raises_input_error("source 'y' in absent.h5 cannot be opened"):
        data_files.load(create_virtual_file("absent.h5"))
    with raises_input_error("source 'z'", "cannot be opened"):
        data_files.load(create_virtual_file(source_name, "z"))
    with raises_input_error("fewer elements than are mapped"):
        data_files.load(create_virtual_file(source_name, first_row=10))
    with raises_input_error("never written"):
        data_files.load(create_virtual_file(source_name, mapped_count=50, first_row=10))
    path = create_virtual_file(source_name)
    with h5py.File(data_files.directory / source_name) as source_file:
        assert data_files.load(path).columns == {"x": source_file["y"][:].tolist()}


def test_hdf5_links_need_their_targets(data_files, create_hdf5):
    def create_linked_file(link):
        return create_hdf5(lambda file: file.update({"w": X, "x": link}))

    source_name = create_hdf5(lambda file: None).name
    assert data_files.load(create_linked_file(h5py.ExternalLink(source_name, "y"))).columns["x"] == Y.tolist()
    for link in (h5py.ExternalLink("absent.h5", "z"), h5py.SoftLink("z")):
        for table in (None, "/", "x"):
            with raises_input_error("'x' is a link to 'z'", "cannot be opened"):
                data_files.load(create_linked_file(link), table=table)


@pytest.mark.parametrize("flags", [{}, {"locking": False}, {"swmr": True}, {"mode": "r+"}])
def test_hdf5_file_that_the_caller_has_open_is_read(data_files, create_hdf5, flags):
    path = create_hdf5(lambda file: file.update({"x": X}))
    with h5py.File(path, **(flags if data_files.comm.size == 1 else {})) as file:
        assert data_files.load(path).columns == {"x": X.tolist()}
        assert file["y"][0] == Y[0]


def test_hdf5_file_with_unflushed_writes_is_read(data_files, create_file):
    open_files = []

    def write(path):
        open_files.append(h5py.File(path, "w", locking=False))
        open_files[0].update({"x": X, "y": Y})

    if data_files.comm.size > 1:
        pytest.skip("only the writing process can see unflushed data")
    assert data_files.load(create_file(write)).columns == {"x": X.tolist()}
    open_files[0].close()


def test_hdf5_virtual_dataset_may_number_its_sources(data_files, create_hdf5):
    def add_content(file):
        unlimited = h5py.h5s.UNLIMITED
        for index, block in enumerate(X.reshape(3, 20)):
            with h5py.File(data_files.directory / f"block{index}.h5", "w") as source_file:
                source_file["x"] = block
        space = h5py.h5s.create_simple((ROW_COUNT,), (unlimited,))
        space.select_hyperslab((0,), (unlimited,), (20,), (20,))
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_virtual(space, b"block%b.h5", b"x", h5py.h5s.create_simple((20,)))
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_DOUBLE, space, dcpl=properties)

    assert data_files.load(create_hdf5(add_content)).columns == {"x": X.tolist()}


def test_short_hdf5_external_raw_file_is_rejected(data_files, create_hdf5):
    def create_external_file(content):
        external = [(str(data_files.save(content)), 0, X.nbytes)]
        return create_hdf5(lambda file: file.create_dataset("x", X.shape, X.dtype, external=external))

    assert data_files.load(create_external_file(X.tobytes())).columns == {"x": X.tolist()}
    with raises_input_error("never written"):
        data_files.load(create_external_file(X[:5].tobytes()))
