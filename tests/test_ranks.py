"""Runs the test modules that are marked `multi_rank` again under mpirun."""

import pytest

from tests.support.launch import ROOT, run_python

# Each rank imports all that it collects, so the modules are selected by their text.
MULTI_RANK_MODULES = [
    str(path.relative_to(ROOT))
    for path in sorted(ROOT.glob("tests/*/**/test_*.py"))
    if "pytest.mark.multi_rank" in path.read_text(encoding="utf-8")
]
COMMUNICATOR_MODULE = "tests/parallel/test_communicator.py"
SAMPLE_MODULES = [
    COMMUNICATOR_MODULE,
    "tests/boosting/test_rank_invariance.py",
    "tests/io/formats/test_delimited.py",
    "tests/io/test_frame_source.py",
    "tests/io/test_sparse_rows.py",
    "tests/jobs/test_distributed_prediction.py",
]
SAMPLE_ARGUMENTS = ["-k", "communicator or more_ranks or clean_file or queries or leafwise", *SAMPLE_MODULES]


# Three ranks divide everything unevenly, and run every test, with threads too. Two add even slices.
# Eight add merges of several steps, and ranks without a row or a feature.
@pytest.mark.parametrize(
    ("rank_count", "selection"),
    [
        pytest.param(2, [COMMUNICATOR_MODULE], id="2-communicator"),
        pytest.param(3, SAMPLE_ARGUMENTS, id="3-sample"),
        pytest.param(3, MULTI_RANK_MODULES[::2], id="3-even-modules", marks=pytest.mark.slow),
        pytest.param(3, MULTI_RANK_MODULES[1::2], id="3-odd-modules", marks=pytest.mark.slow),
        pytest.param(8, SAMPLE_ARGUMENTS, id="8-sample", marks=pytest.mark.slow),
    ],
)
def test_on_several_ranks(rank_count, selection):
    options = ["--with-mpi", "-x", "-q", "-p", "no:cacheprovider"]
    process = run_python("-m", "pytest", *options, *selection, ranks=rank_count, cwd=ROOT, timeout=1500)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]
