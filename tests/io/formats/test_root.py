"""ROOT branch names and jagged branches."""

import numpy as np
import pytest

from tests.support.array_files import write_root
from tests.support.data_files import raises_input_error

pytestmark = pytest.mark.multi_rank

ROW_COUNT = 60
X = np.arange(ROW_COUNT) / 4
Y = np.arange(ROW_COUNT) + 0.5


@pytest.mark.parametrize("method_name", ["mktree", "mkrntuple"])
def test_root_names_may_have_slashes(data_files, create_file, method_name):
    columns = {"dE/dx": X, "E/p": -X, "p": 2 * X}
    table = data_files.load(create_file(write_root, {"events": columns | {"y": Y}}, method_name))
    assert table.columns == {name: values.tolist() for name, values in columns.items()}


@pytest.mark.parametrize("method_name", ["mktree", "mkrntuple"])
def test_jagged_root_branches_are_excluded_with_one_line(data_files, create_file, method_name):
    jagged = {f"jet{index}": [[1.5], [], [2.5, 3.5]] for index in range(12)}
    path = create_file(write_root, {"events": {"x": [1, 2, 3], "y": [0.5, 1.5, 2.5]} | jagged}, method_name)
    table = data_files.load(path)
    assert not table.features.keys() & jagged.keys()
    assert table.summary_lines.count("12 columns with several values in a row") == 1
    with raises_input_error("column 'jet0' is a jagged or nested branch"):
        data_files.load(path, "jet0")
