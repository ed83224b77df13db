import json

import pytest

from tests.support.launch import ROOT, run_python


def run_benchmark(*arguments, module="__main__"):
    """Run the benchmark's `module` with `arguments`, assert that it succeeds, and return its report."""
    process = run_python(
        "-m", f"benchmarks.{module}", *arguments, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'scripts'}"}
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_the_benchmark_compares_mpigbdt_with_the_fastest_peer(tmp_path):
    options = ["digits", "--set", "rounds=20", "--work", tmp_path]
    report = run_benchmark(*options, "--sides", "hist", "lightgbm", "xgboost")
    record, *peer_records = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert record["loss"] == pytest.approx(peer_records[0]["loss"], rel=0.25)
    assert record["loss"] < 1
    speedup = min(peer["round_seconds"] for peer in peer_records) / record["round_seconds"]
    assert f"`hist`, speedup per round over the fastest peer: {speedup:.3f}" in report
    assert "rounds 20" in report
    assert run_benchmark(*options, "--report", "--plot", tmp_path / "speed.svg") == report
    assert "digits" in (tmp_path / "speed.svg").read_text()


@pytest.mark.slow
def test_the_matrix_reports_and_plots_the_speedups_of_whole_fits(tmp_path):
    results_path = tmp_path / "matrix.json"
    options = ["--tables", "correlated", "--cells", "depth_3", "--results", results_path]
    report = run_benchmark(*options, "--sides", "hist", "lightgbm", "--repeats", "1", module="matrix")
    record, peer_record = json.loads(results_path.read_text())
    assert record["loss"] == pytest.approx(peer_record["loss"], rel=0.03)
    speedup = peer_record["seconds"] / record["seconds"]
    assert f"`hist`, speedup over LightGBM: geometric mean {speedup:.3f}" in report
    assert run_benchmark(*options, "--report", "--plot", tmp_path / "speed.svg", module="matrix") == report
    assert "depth_3" in (tmp_path / "speed.svg").read_text()
