"""Write an exported model, and the file of column names and category codes that its input needs."""

import dataclasses
import os
from contextlib import ExitStack
from pathlib import Path

import orjson

from mpigbdt.dataset.schema import OFFSET_ROLES
from mpigbdt.files import check_writable, is_stream, write_atomically
from mpigbdt.messages import format_count, log_message
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.base import Exporter
from mpigbdt.model.export.registry import get_exporter
from mpigbdt.model.file import to_derived_entries


def export_model(model: Ensemble, format_name: str, path: Path, without_offset: bool = False) -> None:
    """Write `model` to `path` in the format `format_name`, and its input codes to `path`.codes.json.

    With `without_offset`, the export has no offset or exposure input. A stream gets only the main file.
    """
    exporter = get_exporter(format_name)
    if model.schema.is_wide:
        model = model.compact
        log_message(f"The export takes only the {len(model.schema.features):,} columns that the trees use.")
    if without_offset:
        model = dataclasses.replace(model, schema=model.schema.drop_offset_roles())
    codes_json = _serialize_codes(model, exporter)
    if not exporter.supports_shared_trees:
        model = model.to_separate_trees()
    exported_model = model if exporter.computes_derived_features else model.expanded
    check_writable(path)
    contents = exporter.serialize_files(exported_model, codes_json.decode(), path)
    if model.derived and not exporter.computes_derived_features:
        log_message(
            f"warning: the export takes {format_count(len(model.derived), 'derived feature')} too. "
            "Build its input with Model.matrix, export to C or ONNX, or train with model.derive: none."
        )
    if exporter.usage_note:
        log_message(exporter.usage_note)
    if is_stream(path):
        _write_files({path: contents[path]})
        return
    codes_path = path.with_name(f"{path.name}.codes.json")
    _write_files(contents | {codes_path: codes_json})
    log_message(
        f"Wrote {', '.join(map(str, contents))}, and its column order and category codes to {codes_path}."
    )


def _write_files(contents: dict[Path, bytes]) -> None:
    """Write `contents` by path. No file is replaced until all of them are on the disk."""
    for path in contents:
        check_writable(path)
    with ExitStack() as stack:
        for path, content in contents.items():
            with stack.enter_context(write_atomically(path)).open("wb") as file:
                file.write(content)
                if not is_stream(path):
                    file.flush()
                    os.fsync(file.fileno())


def _serialize_codes(model: Ensemble, exporter: Exporter) -> bytes:
    """Return the JSON that describes the export's input columns, category codes and outputs."""
    schema = model.schema
    offset_names = [schema.roles[role] for role in OFFSET_ROLES if role in schema.roles]
    document: dict[str, object] = {
        "features": [*model.feature_names, *(offset_names if exporter.has_offset_columns else ())],
        "categories": {
            feature.name: {level: code for code, level in enumerate(feature.levels)}
            for feature in schema.features
            if feature.has_levels
        },
        "seconds_since_1970": [feature.name for feature in schema.features if feature.kind == "datetime"],
        "classes": schema.classes,
        "positive": schema.classes[schema.positive] if len(schema.classes) == 2 else None,
    }
    if model.derived and not exporter.computes_derived_features:
        document["derived"] = to_derived_entries(model)
    if model.objective.parts:
        document |= {"outputs": model.objective.output_names, "target_classes": schema.target_classes}
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
