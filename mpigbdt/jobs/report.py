"""The `report` job: write a model's summary and plots as one self-contained HTML page."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import escape
from itertools import chain, islice, product
from pathlib import Path

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.table import Table, extract_column, take_rows
from mpigbdt.errors import InputError
from mpigbdt.files import check_writable, write_atomically
from mpigbdt.jobs.evaluate import compute_metrics, score_rows, select_metrics
from mpigbdt.jobs.input_files import InputFiles
from mpigbdt.messages import escape_unprintable, format_name_list, log_message
from mpigbdt.model.model import Model
from mpigbdt.model.report.drawing import to_svg, use_report_style
from mpigbdt.model.report.feature_fit_plots import list_outcomes, plot_feature_fit
from mpigbdt.model.report.fit_plots import plot_fit
from mpigbdt.model.report.model_plots import (
    plot_first_tree,
    plot_importance,
    plot_learning_curves,
    plot_partial_dependence,
    plot_trial_scores,
)
from mpigbdt.model.summary import format_summary_fields, format_value, summarize_model
from mpigbdt.model.tree_dump import format_tree_lines

_DEPENDENCE_SAMPLE_ROWS = 500
_TOP_FEATURE_COUNT = 6  # So many features of the highest gain are plotted without a request.
_MAX_TREE_LINES = 2000

_PAGE_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1d2630; background: #fff; max-width: 1080px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
h2 {{ border-bottom: 1px solid #d5dbe1; margin-top: 1.8em }}
th {{ text-align: left; vertical-align: top; padding-right: 2em; white-space: nowrap }}
p, summary {{ color: #55616e }}
svg {{ max-width: 100%; height: auto; vertical-align: top; margin-top: 1em }}
pre {{ overflow-x: auto; font-size: 12px }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def write_report(
    model: Model, title: str, input_files: InputFiles, path: Path, feature_names: Sequence[str] = ()
) -> None:
    """Write the HTML report on `model` to `path`. If `input_files` has paths, it includes plots of them.

    `feature_names` are plotted in addition to the constrained and the most important features.
    """
    check_writable(path)
    if feature_names and not input_files.paths:
        raise InputError(f"--feature {feature_names[0]!r} needs data to plot: give a file after the model")
    try:
        requested_features = list(map(model.schema.find_feature_index, feature_names))
    except InputError as error:
        raise InputError(f"--feature: {error}") from None
    with use_report_style(), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts render the text, not matplotlib's.
        body = "\n".join(_render_sections(model, input_files, requested_features))
    page = _PAGE_TEMPLATE.format(title=escape(title), body=body)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
    log_message(f"Wrote {path}.")


def _render_sections(model: Model, input_files: InputFiles, requested_features: list[int]) -> Iterator[str]:
    """Yield the HTML fragments of the page's body, in order."""
    summary = summarize_model(model)
    importance = [entry for entry in summary["importance"] if entry["splits"]]
    yield _render_table(format_summary_fields(summary) | _format_role_and_constraint_fields(model))
    if curves := [to_svg(figure) for figure in plot_learning_curves(model)]:
        yield "<h2>Learning curves</h2>"
        yield from curves
    if model.trials:
        yield "<h2>Trials</h2>"
        yield to_svg(plot_trial_scores(model.trials))
    if importance:
        yield "<h2>Feature importance</h2>"
        yield to_svg(plot_importance(importance))
    if input_files.paths:
        names = [entry["feature"] for entry in importance[:_TOP_FEATURE_COUNT]]
        names += [name for name, direction in model.settings.monotone.items() if direction]
        names += chain.from_iterable(model.settings.interactions)
        feature_indices = [*requested_features, *map(model.schema.find_feature_index, names)]
        yield from _render_data_sections(model, input_files, list(dict.fromkeys(feature_indices)))
    if model.trees:
        heading, *lines = map(escape, islice(format_tree_lines(model, 0), _MAX_TREE_LINES))
        text = "\n".join(lines)
        yield "<h2>The first tree</h2>"
        yield f"<p>{heading}. The upper branch is yes.</p>"
        yield to_svg(plot_first_tree(model))
        caption = f"As text, up to {_MAX_TREE_LINES:,} lines"
        yield f"<details><summary>{caption}</summary><pre>{text}</pre></details>"


def _format_role_and_constraint_fields(model: Model) -> dict[str, str]:
    """Return the text, by heading, of the exposure, offset and weight columns, and of every constraint."""
    roles = model.schema.roles
    fields = {role.capitalize(): roles[role] for role in ("exposure", "offset", "weight") if role in roles}
    fields["Monotone"] = "; ".join(
        f"{name} {'non-decreasing' if direction > 0 else 'non-increasing'}"
        for name, direction in model.settings.monotone.items()
        if direction
    )
    fields["Interactions"] = "; ".join(
        f"within {{{', '.join(map(str, names))}}}" for names in model.settings.interactions
    )
    return {heading: escape_unprintable(text) for heading, text in fields.items() if text}


def _render_data_sections(model: Model, input_files: InputFiles, feature_indices: list[int]) -> Iterator[str]:
    """Yield the HTML for the fit on `input_files`, and the plots of the features `feature_indices`."""
    sample = _ReservoirSample(model)
    column_parts = {index: [np.empty(0, np.float32)] for index in feature_indices}

    def record_batch(batch: Table) -> Table:
        """Add `batch` to the sample and to the plotted columns, and return it."""
        for index, parts in column_parts.items():
            parts.append(np.array(extract_column(batch.columns, index)))
        return sample.add_batch(batch)

    has_targets = input_files.has_targets(model)
    batches = map(record_batch, input_files.read_batches(model, with_labels=has_targets))
    if has_targets:
        labels, scores = score_rows(model, batches, input_files)
    else:
        deque(batches, maxlen=0)  # Consume the batches, to fill the sample.
    exposure = _read_exposure(model, input_files, has_targets)
    columns = [
        (model.schema.features[index], np.concatenate(column_parts.pop(index))) for index in feature_indices
    ]
    outcomes = []
    if has_targets:
        metric_values = compute_metrics(model, select_metrics(model), labels, scores, input_files)
        file_names = format_name_list([Path(path).name for path in input_files.paths], 3)
        yield f"<h2>Fit on {escape(file_names)}</h2>"
        fields = {"Rows": f"{len(labels):,}"}
        if exposure is not None:
            fields["Total exposure"] = format_value(float(exposure.sum()))
        if model.threshold is not None:
            fields["threshold"] = format_value(model.threshold)
        yield _render_table(fields | {name: format_value(value) for name, value in metric_values.items()})
        yield from map(to_svg, plot_fit(model, labels, scores, exposure))
        if labels.group is None:  # `score_rows` reorders the rows of queries.
            outcomes = list(list_outcomes(model, labels, scores, exposure))
    else:
        log_message(
            f"The data has no column {model.schema.roles['target']!r}, so the report cannot show the fit."
        )
    if columns and len(sample.rows):
        yield "<h2>Partial dependence</h2>"
        quantity = "mean prediction" if exposure is None else "predicted rate, weighted by exposure,"
        yield f"<p>The {quantity} for {len(sample.rows):,} sampled rows as one feature is varied.</p>"
        features = sample.rows[:, :-1]
        offset = sample.rows[:, -1]
        sample_exposure = np.ones(len(offset)) if exposure is None else exposure[sample.row_indexes]
        for feature, values in columns:
            figure = plot_partial_dependence(
                model.compact, feature, values, features, offset, sample_exposure, input_files.pool
            )
            yield to_svg(figure)
    if columns and outcomes:
        yield f"<h2>Observed and predicted {'means' if exposure is None else 'rates'}</h2>"
        yield "<p>All rows are binned by one feature. A bin with a short bar has a noisy observed value.</p>"
        for (feature, values), outcome in product(columns, outcomes):
            yield to_svg(plot_feature_fit(feature, values, outcome))


def _read_exposure(model: Model, input_files: InputFiles, with_labels: bool) -> Array | None:
    """Return the exposure [rows] of `input_files`, or None if `model` has no exposure column.

    Labels hold only the sum of the offset and the log of the exposure, so this reads without the offset.
    """
    if "exposure" not in model.schema.roles:
        return None
    roles = {role: name for role, name in model.schema.roles.items() if role != "offset"}
    model_without_offset = replace(model, schema=replace(model.schema, roles=roles))
    batches = input_files.read_batches(model_without_offset, with_labels=with_labels)
    return np.exp(np.concatenate([np.empty(0), *(batch.labels.offset for batch in batches)]))


class _ReservoirSample:
    """A uniform sample of the rows of all added batches: those with the smallest random keys.

    `rows` has the features of `model.compact` and, as its last column, the offset.
    `row_indexes` has the index of each sampled row among the rows of all batches.
    """

    def __init__(self, model: Model) -> None:
        self.rows = np.empty((0, len(model.compact.schema.features) + 1))
        self.row_indexes = np.empty(0, np.int64)
        self._model = model
        self._rng = np.random.default_rng(0)
        self._keys = np.empty(0)
        self._total_row_count = 0

    def add_batch(self, batch: Table) -> Table:
        """Update the sample with the rows of `batch`, and return `batch` unchanged."""
        batch_keys = self._rng.random(len(batch))
        candidates = np.argsort(batch_keys)[:_DEPENDENCE_SAMPLE_ROWS]
        offset = np.zeros(len(candidates)) if batch.labels.offset is None else batch.labels.offset[candidates]
        features = self._model.select_used_columns(take_rows(batch.columns, candidates))
        keys = np.concatenate([self._keys, batch_keys[candidates]])
        selected = np.argsort(keys)[:_DEPENDENCE_SAMPLE_ROWS]
        self._keys = keys[selected]
        self.rows = np.vstack([self.rows, np.column_stack([features, offset])])[selected]
        self.row_indexes = np.concatenate([self.row_indexes, self._total_row_count + candidates])[selected]
        self._total_row_count += len(batch)
        return batch


def _render_table(fields: dict[str, str]) -> str:
    """Return an HTML table with one row for each heading and text in `fields`."""
    rows = (f"<tr><th>{escape(heading)}</th><td>{escape(text)}</td></tr>" for heading, text in fields.items())
    return f"<table>{''.join(rows)}</table>"
