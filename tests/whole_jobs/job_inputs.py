"""Write a random job's tables in its data format, and build its config."""

import numpy as np
from scipy.sparse import csr_array

from tests.whole_jobs.random_jobs import EXTRA_ROW_COUNT


def get_tables(job):
    """Return the job's training table and any validation table, by their keys under `data`."""
    tables = {"train": job.table[: job.train_row_count]}
    if job.has_valid_table:
        tables["valid"] = job.table[job.train_row_count : -EXTRA_ROW_COUNT]
    return {key: table.reset_index(drop=True) for key, table in tables.items()}


def write_data_files(job, directory):
    """Write the job's tables to `directory`, unless they are passed in memory."""
    for key, table in get_tables(job).items():
        path = directory / f"{key}.{job.data_format}"
        match job.data_format:
            case "parquet":
                table.to_parquet(path, row_group_size=170)
            case "csv":
                table.to_csv(path, index=False)
            case "libsvm":
                path.write_text("".join(format_libsvm_lines(job, table)))


def format_libsvm_lines(job, table):
    """Yield a line for each row of `table`. The first has every feature, which fixes the column count."""
    for row_index, values in enumerate(table[job.feature_names].to_numpy(float).tolist()):
        query = [f"qid:{table['query'][row_index]}"] if "query" in table else []
        entries = zip(job.libsvm_indices, values, strict=True)
        tokens = [f"{index}:{value}" for index, value in entries if value or row_index == 0]
        yield " ".join([str(table["y"][row_index]), *query, *tokens]) + "\n"


def build_data_settings(job, directory, data_format):
    """Return the `data` section for reading the job's tables from `data_format`."""
    tables = get_tables(job)
    if data_format == "memory":
        return job.data_settings | tables
    settings = job.data_settings | {key: str(directory / f"{key}.{data_format}") for key in tables}
    if data_format == "libsvm":
        settings.pop("group", None)
        settings |= {"target": 0, "first_index": 1, "format": "libsvm"}
    return settings


def build_prediction_input(job, rows):
    """Convert `rows` of the job's table to what its model predicts from."""
    if job.data_format != "libsvm":
        return rows
    matrix = csr_array(rows[job.feature_names].to_numpy(float))
    column_indices = np.array(job.libsvm_indices)[matrix.indices] - 1
    return csr_array((matrix.data, column_indices, matrix.indptr), (len(rows), job.libsvm_indices[-1]))
