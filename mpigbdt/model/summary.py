"""Summarize a model, and compute its feature importance."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpigbdt.compiled.types import Array
from mpigbdt.messages import escape_unprintable, format_name_list
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.forest import concatenate_node_arrays
from mpigbdt.model.tree import LEAF, Tree

_MAX_LISTED_CLASSES = 30
_SUMMARY_SETTINGS = ("method", "growth", "learning_rate", "max_depth")


def sum_by_feature(model: Ensemble, field_name: str | None) -> Array:
    """Sum the `Tree` field `field_name` over each feature's splits [features], or count them for None.

    The total of a derived feature is divided equally among its inputs.
    """
    node_features = concatenate_node_arrays(model.trees, "feature", np.int64)
    node_values = concatenate_node_arrays(model.trees, field_name, np.float64) if field_name else None
    # Bin 0 collects the leaves.
    totals = np.bincount(node_features - LEAF, node_values, len(model.expanded.schema.features) + 1)
    return model.distribute_to_inputs(totals[1:])


def compute_importance(model: Ensemble) -> list[dict[str, Any]]:
    """Return each feature's total gain, total cover and split count, in descending order of gain."""
    gains = sum_by_feature(model, "gain").tolist()
    covers = sum_by_feature(model, "cover").tolist()
    split_counts = np.ceil(sum_by_feature(model, None)).astype(int).tolist()
    entries = [
        {"feature": name, "gain": gain, "cover": cover, "splits": splits}
        for name, gain, cover, splits in zip(model.feature_names, gains, covers, split_counts, strict=True)
    ]
    return sorted(entries, key=lambda entry: -entry["gain"])


def _compute_depth(tree: Tree) -> int:
    """Return the number of splits on the longest path of `tree`."""
    node_depths = [0] * len(tree.left)
    for node, left in enumerate(tree.left.tolist()):
        if left != LEAF:
            node_depths[left] = node_depths[node] + 1
            node_depths[left + 1] = node_depths[node] + 1
    return max(node_depths)


def summarize_model(full_model: Ensemble) -> dict[str, Any]:
    """Return the summary that `inspect --json` prints. For a wide table it lists only the split features."""
    model = full_model.reported
    schema = model.schema
    summary = {
        "imported_from": schema.imported_from,
        "objective": model.settings.objective,
        "target": schema.roles.get("target"),
        "targets": schema.targets if len(schema.targets) > 1 else [],
        "classes": model.classes,
        "positive": model.classes[schema.positive] if len(model.classes) == 2 else None,
        "features": [{"name": feature.name, "kind": feature.kind} for feature in schema.features],
        "unused_features": len(full_model.schema.features) - len(schema.features),
        "derived": model.expanded.feature_names[len(schema.features) :],
        "trials": model.trials,
        "rounds": model.rounds,
        "trees": len(model.trees),
        "leaves": sum(len(tree.left) // 2 + 1 for tree in model.trees),
        "depth": max(map(_compute_depth, model.trees), default=0),
        "base_score": model.base_score,
        "settings": model.settings.model_dump(mode="json"),
        "chosen": model.chosen,
        "metrics": {
            dataset_name: {
                name: curve[min(model.rounds, len(curve)) - 1] for name, curve in curves.items() if curve
            }
            for dataset_name, curves in model.history.items()
        },
        "importance": compute_importance(model),
    }
    optional_keys = ("imported_from", "targets", "unused_features", "derived", "trials")
    return {key: value for key, value in summary.items() if value or key not in optional_keys}


def format_summary_fields(summary: dict[str, Any]) -> dict[str, str]:
    """Format a result of `summarize_model`, except the importance, as one line of text per heading."""
    kind_counts = Counter(feature["kind"] for feature in summary["features"])
    kinds_text = ", ".join(f"{count:,} {kind}" for kind, count in kind_counts.items())
    unused_count = summary.get("unused_features", 0)
    if unused_count:
        kinds_text += f", and {unused_count:,} that no tree uses"
    positive_text = "" if summary["positive"] is None else f" (positive: {summary['positive']!r})"
    fields = {
        "Objective": summary["objective"],
        "Target": escape_unprintable(", ".join(summary.get("targets", [summary["target"] or ""]))),
        "Classes": format_name_list(summary["classes"], _MAX_LISTED_CLASSES) + positive_text,
        "Features": f"{kind_counts.total() + unused_count:,} ({kinds_text})",
        "Derived": format_name_list(summary.get("derived", [])),
        "Trees": "{trees:,} in {rounds:,} rounds, {leaves:,} leaves, depth up to {depth:,}".format(**summary),
        "Settings": _format_items({key: summary["settings"][key] for key in _SUMMARY_SETTINGS}),
        "Chosen": _format_items(summary["chosen"]),
    }
    if "imported_from" in summary:  # Its target and settings are placeholders.
        fields |= {"Target": "", "Settings": "", "Imported": f"from {summary['imported_from']}"}
    for dataset_name, metric_values in summary["metrics"].items():
        fields[escape_unprintable(dataset_name.capitalize())] = _format_items(metric_values)
    return {heading: text for heading, text in fields.items() if text}


def format_summary_lines(model: Ensemble) -> Iterator[str]:
    """Yield the lines that `inspect` prints: the summary, and then the table of feature importance."""
    summary = summarize_model(model)
    for heading, text in format_summary_fields(summary).items():
        yield f"{heading:<11}{text}"
    total_gain = sum(entry["gain"] for entry in summary["importance"]) or 1.0
    yield f"\n{'share':>6}{'gain':>13}{'cover':>13}{'splits':>9}  feature"
    for entry in summary["importance"]:
        totals_text = "{gain:13.6g}{cover:13.6g}{splits:9,}".format(**entry)
        yield f"{entry['gain'] / total_gain:6.1%}{totals_text}  {escape_unprintable(entry['feature'])}"


def format_value(value: Any) -> str:
    """Format a setting or metric: a float with 6 digits or as `undefined`, and a list joined by ` + `."""
    if isinstance(value, float):
        return f"{value:.6g}" if np.isfinite(value) else "undefined"
    return " + ".join(map(str, value)) if isinstance(value, list) else str(value)


def _format_items(values: dict[str, Any]) -> str:
    """Format `values` as `key value, key value`."""
    return escape_unprintable(", ".join(f"{key} {format_value(value)}" for key, value in values.items()))
