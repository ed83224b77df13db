"""Whole fits on more threads than cores. Each runs in a process with a timeout, since a fault is a hang."""

from tests.support.launch import run_python

CHANGING_WORKER_COUNT = """
import numpy as np, mpigbdt
rng = np.random.default_rng(0)
table = {f"x{index}": rng.random(7000) for index in range(12)}
table["y"] = table["x0"] * table["x1"] + rng.normal(0, 0.1, 7000)
predictions = set()
for threads in (1, 3, 4, 16):
    config = {"data": {"train": table, "target": "y"}, "model": {"rounds": 5, "derive": ["pairs"]}}
    model = mpigbdt.train(config | {"run": {"threads": threads}})
    predictions.add(model.predict(table).tobytes())
print(len(predictions), len(model.derived) > 0)
"""

LEAF_AS_FIRST_TREE = """
import numpy as np, mpigbdt
table = {"x": np.ones(300), "y": np.arange(300.0)}
settings = {"objective": "quantile", "alpha": [0.1, 0.5, 0.9], "rounds": 3, "row_sample": 1}
config = {"data": {"train": table, "target": "y"}, "model": settings}
try:
    mpigbdt.train(config | {"run": {"time_limit": 0}})
except mpigbdt.Stopped:
    resumed_model = mpigbdt.train(config)
model = mpigbdt.train(config | {"model": settings | {"init_model": resumed_model}, "output": False})
print(len(model.trees[0].left), *model.predict(table)[0])
"""

INTERRUPTED_FITS = """
import signal, threading, numpy as np, mpigbdt
rng = np.random.default_rng(0)
features = rng.random((12_000, 10))
target = features[:, 0] + rng.normal(size=12_000)
config = {"data": {"train": {"y": target} | {f"x{i}": x for i, x in enumerate(features.T)}, "target": "y"}}
config |= {"model": {"rounds": 100_000, "max_depth": 2}, "run": {"threads": 3}}
signal.signal(signal.SIGALRM, signal.default_int_handler)

def start_timer(round_number, metrics, model):
    if round_number == 2:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.01))

errors = []
for _ in range(20):
    try:
        mpigbdt.train(config, callbacks=[start_timer])
    except KeyboardInterrupt as error:
        errors.append(error)  # Its traceback keeps the pool from being collected.
    assert threading.active_count() == 1, threading.enumerate()
print(len(errors))
"""


def run_program(source, directory):
    """Run the Python program `source` in `directory`, and return the words that it prints."""
    process = run_python("-W", "ignore", "-c", source, cwd=directory, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_derived_columns_that_change_the_worker_count_give_the_one_thread_model(tmp_path):
    assert run_program(CHANGING_WORKER_COUNT, tmp_path) == ["1", "True"]


def test_shared_model_whose_first_tree_is_a_leaf_resumes_continues_and_predicts(tmp_path):
    node_count, *quantiles = map(float, run_program(LEAF_AS_FIRST_TREE, tmp_path))
    assert node_count == 1
    assert max(abs(value - expected) for value, expected in zip(quantiles, (30, 150, 270), strict=True)) < 2


def test_interrupt_at_any_moment_leaves_no_thread(tmp_path):
    assert run_program(INTERRUPTED_FITS, tmp_path) == ["20"]
