"""The memory estimates of `train --dry-run`."""

import re

import numpy as np

from tests.support.training_job import run_in_process


def test_dry_run_reports_memory_and_rss(job, capsys):
    rows = np.random.default_rng(0).normal(size=(20_000, 40)).astype(np.float32)
    column_names = ["y", *(f"x{index}" for index in range(39))]
    data_path = job.directory / "rows.npy"
    np.save(data_path, np.rec.fromarrays(rows.T, names=column_names))
    run_in_process("train", job.config, "--dry-run", f"data.train={data_path}")
    sizes = re.findall(r"^ +(?:1|8) +1 +([\d.]+) MB +([\d.]+) MB", capsys.readouterr().out, re.MULTILINE)
    (total_size, single_rss), (rank_size, rank_rss) = np.array(sizes, float)
    assert single_rss == total_size
    assert rank_size < total_size / 4 < total_size / 2 < rank_rss <= total_size
