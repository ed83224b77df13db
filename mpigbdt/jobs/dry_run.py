"""Implements `train --dry-run`, which validates a job and estimates its memory without storing its data."""

from mpigbdt.config import Config, ResolvedSettings
from mpigbdt.dataset.sizing import DatasetSize, choose_layout, estimate_job_bytes
from mpigbdt.files import check_writable
from mpigbdt.io.loading import TrainingData, load_training_data
from mpigbdt.io.summary import format_feature_list
from mpigbdt.jobs.agreement import check_same_job
from mpigbdt.jobs.init_model import open_init_model
from mpigbdt.jobs.train import build_size_based_model, check_validation, start_pool
from mpigbdt.parallel.communicator import Communicator
from mpigbdt.parallel.memory import estimate_min_table_bytes, format_byte_size
from mpigbdt.selection.defaults import resolve_settings

_EXAMPLE_CLUSTER_SIZES = ((1, 1), (8, 1), (64, 2), (512, 16))  # Each is a rank count and a host count.
# Training chooses these from the labels, which a dry run does not store. They do not affect the report.
_PLACEHOLDER_SETTINGS = {"l2": 0.0, "min_child_weight": 0.0, "min_samples_leaf": 1}


def describe_job(config: Config, comm: Communicator) -> list[str]:
    """Validate the job, and return the lines of its report. This is collective.

    The report has the data summary, the features, and the layout and memory for several cluster sizes.
    """
    check_same_job(config, "train --dry-run", comm)
    check_validation(config)
    if comm.is_master and config.output:
        check_writable(config.output)
    config = open_init_model(config, comm)
    pool = start_pool(config, comm)
    data = load_training_data(config, comm, pool, False)
    model = build_size_based_model(config, data.schema, data.objective, data.row_counts.kept_count)
    settings = resolve_settings(model, **_PLACEHOLDER_SETTINGS)
    cluster_sizes = sorted({(comm.size, len(comm.gather_ranks_by_host())), *_EXAMPLE_CLUSTER_SIZES})
    return [
        *data.summary_lines,
        *format_feature_list(data.schema),
        "",
        "ranks  hosts  layout    memory per rank, about  RSS per rank, at most",
        *(
            _format_memory_row(data, settings, config.run.explicit_parallel, rank_count, host_count)
            for rank_count, host_count in cluster_sizes
        ),
        "RSS counts a host's shared memory in each of its ranks, as Slurm's jobacct_gather/linux does "
        "without UsePss.",
        "Add 200 MB per rank for Python and its libraries, and up to 700 MB per host for histograms.",
    ]


def _format_memory_row(
    data: TrainingData,
    settings: ResolvedSettings,
    requested_layout: str | None,
    rank_count: int,
    host_count: int,
) -> str:
    """Return the report's row with the layout and the estimated memory per rank for one cluster size."""
    train_row_count = data.row_counts.kept_count
    row_count = train_row_count + data.valid_row_count
    feature_count = len(data.schema.features)
    layout = choose_layout(
        requested_layout, settings, train_row_count, data.schema, host_count, data.entry_count
    )
    divides_rows = layout == "rows" and host_count > 1
    if data.entry_count is None or divides_rows:
        size = DatasetSize(row_count, feature_count)
    else:
        size = DatasetSize(row_count, 0, data.entry_count)
    shared_bytes, private_bytes = estimate_job_bytes(size, data.schema, settings, divides_rows, host_count)
    loading_bytes = estimate_min_table_bytes(row_count, feature_count, data.entry_count) // rank_count
    mean_bytes = max((shared_bytes + private_bytes) // rank_count, loading_bytes)
    resident_bytes = max(shared_bytes // host_count + private_bytes // rank_count, loading_bytes)
    layout_name = layout if host_count > 1 else ""
    return (
        f"{rank_count:5}  {host_count:5}  {layout_name:8}  "
        f"{format_byte_size(mean_bytes):22}  {format_byte_size(resident_bytes)}"
    )
