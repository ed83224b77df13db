"""Ranks that call `mpigbdt.train` with different configs."""

import json

from tests.support import launch

# For each case in its argument, rank 1 trains with those overrides and rank 0 without.
PROGRAM = """
import json, os, sys
from mpi4py import MPI
import mpigbdt

rank = MPI.COMM_WORLD.rank
job_directory = os.getcwd()
for overrides in json.loads(sys.argv[1]):
    overrides = overrides if rank else {}
    os.chdir(os.path.join(job_directory, overrides.pop("working_directory", "")))
    try:
        mpigbdt.train({"data.train": "rows.csv", "data.target": "y", "model.rounds": 2} | overrides)
        outcome = "trained"
    except mpigbdt.InputError as error:
        outcome = str(error)
    outcomes = MPI.COMM_WORLD.gather(outcome)
    if rank == 0:
        print(json.dumps(outcomes))
"""


def test_ranks_may_differ_only_in_settings_that_do_not_affect_the_result(job):
    (job.directory / "elsewhere").mkdir()
    job.write_rows("elsewhere/rows.csv", seed=1)
    cases = [
        ({"data.train": "elsewhere/rows.csv"}, "data.train is ['rows.csv'] on rank 0 and ['elsewhere/rows"),
        ({"working_directory": "elsewhere"}, "data.train is a relative path"),
        ({"model.seed": 1}, "model.seed is 0 on rank 0 and 1 on rank 1"),
        ({"output": "other.json"}, "output is 'model.json' on rank 0"),
        ({"run.log": "log.jsonl"}, "run.log is None on rank 0"),
        ({"data.train": str(job.directory / "rows.csv"), "run.threads": 2, "run.time_limit": 900}, "trained"),
    ]
    argument = json.dumps([overrides for overrides, _ in cases])
    process = launch.run_python("-c", PROGRAM, argument, ranks=2, cwd=job.directory)
    assert process.returncode == 0, process.stderr
    for (_, expected), line in zip(cases, process.stdout.splitlines(), strict=True):
        master_outcome, other_outcome = json.loads(line)
        assert expected in master_outcome
        assert master_outcome == other_outcome
