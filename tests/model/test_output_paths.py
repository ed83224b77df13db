"""`predict` and `cv` write only the formats that a path's suffix names."""

import pytest

from mpigbdt.errors import InputError


@pytest.mark.parametrize("arguments", ["predict houses.json houses.csv", "cv houses.yaml"])
@pytest.mark.parametrize(
    ("output", "message"),
    [("p.root", "not .root"), ("p.csv.lz4", "not .lz4"), ("p.NC", "not .nc"), ("results/", "a directory")],
)
def test_an_unsupported_output_is_rejected_and_nothing_is_written(
    run_cli, sample_directory, arguments, output, message
):
    paths = set(sample_directory.iterdir())
    with pytest.raises(InputError, match=message):
        run_cli(arguments, "-o", output)
    assert set(sample_directory.iterdir()) == paths


@pytest.mark.parametrize("output", ["p.CSV", "p.txt", "predictions"])
def test_text_suffixes_give_csv(run_cli, sample_directory, output):
    run_cli("predict houses.json houses.csv -o", output)
    assert (sample_directory / output).read_text() == run_cli("predict houses.json houses.csv")


def test_final_empty_rows_get_no_prediction(run_cli, sample_directory):
    text = (sample_directory / "houses.csv").read_text()
    empty_row = "," * text.partition("\n")[0].count(",") + "\n"
    (sample_directory / "padded.csv").write_text(text + 3 * empty_row)
    assert run_cli("predict houses.json padded.csv") == run_cli("predict houses.json houses.csv")
