"""Fill the templates of the C source file, its header and the Fortran module."""

import json
import re
import zlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from mpigbdt.dataset.schema import OFFSET_ROLES, Feature
from mpigbdt.errors import InputError
from mpigbdt.messages import log_message
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.c_tables import format_tables
from mpigbdt.model.export.output_transform import get_output_transform
from mpigbdt.version import __version__

_MAX_FORTRAN_NAME_LENGTH = 63
_MAX_NAME_LENGTH = _MAX_FORTRAN_NAME_LENGTH - len("_output_count")  # That is the longest suffix.
_MAX_COMMENT_LEVELS = 100
_MAX_COMMENT_TEXT_LENGTH = 100


def to_c_files(model: Ensemble, path: Path) -> dict[Path, bytes]:
    """Return the content of the C file `path`, of its header and of its Fortran module, by path."""
    header_path = path.with_name(f"{path.stem}.h")
    if path.suffix.lower() == header_path.suffix:
        raise InputError(f"{path} is the name of the header: name the C file, such as {path.stem}.c")
    name = to_identifier(path.stem)
    if name != path.stem:
        log_message(f"The functions are named {name}_predict and {name}_predict_raw.")
    transform = get_output_transform(model.objective)
    input_descriptions = [_describe_feature(feature) for feature in model.schema.features]
    roles = model.schema.roles
    input_descriptions += [
        f"{_quote_text(roles[role])}: the {role}" for role in OFFSET_ROLES if role in roles
    ]
    _, output_names = model.objective.get_column_names()
    values: dict[str, object] = {
        "version": __version__,
        "name": name,
        "macro_name": name.upper(),
        "input_count": len(input_descriptions),
        "output_count": len(transform.columns),
        "score_count": model.output_count,
        "input_comment": _format_numbered_comment(input_descriptions),
        "output_comment": _format_numbered_comment([*map(_quote_text, output_names)]),
    }
    # The C file repeats the header, so it compiles alone and under any file name.
    header = _fill_template("predictor.h.in", values)
    source = _fill_template("predictor.c.in", values | {"header": header} | format_tables(model, transform))
    return {
        path: source.encode("ascii"),
        header_path: header.encode("ascii"),
        path.with_name(f"{path.stem}_module.f90"): _fill_template("module.f90.in", values).encode("ascii"),
    }


def to_identifier(stem: str) -> str:
    """Return `stem` as a valid prefix of identifiers in C and Fortran, which may be a keyword."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", stem)
    if not name[:1].isalpha():
        name = f"model_{name}"
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    checksum_suffix = f"_{zlib.crc32(name.encode()):08x}"  # It distinguishes names with equal beginnings.
    return name[: _MAX_NAME_LENGTH - len(checksum_suffix)] + checksum_suffix


def _fill_template(file_name: str, values: dict[str, object]) -> str:
    """Return the template `file_name` with its placeholders replaced by `values`."""
    text = files("mpigbdt.model.export").joinpath("templates", file_name).read_text(encoding="ascii")
    return Template(text).substitute(values)


def _describe_feature(feature: Feature) -> str:
    """Return the comment text for an input column: its name, and its unit or category codes."""
    name = _quote_text(feature.name)
    if feature.kind == "datetime":
        return f"{name}: seconds since 1970-01-01 UTC"
    if not feature.has_levels:
        return name
    listed_levels = feature.levels if len(feature.levels) <= _MAX_COMMENT_LEVELS else ()
    level_lines = [
        f"\n *           {code} = {_quote_text(level)}" for code, level in enumerate(listed_levels)
    ]
    return f"{name}: one of {len(feature.levels)} codes{''.join(level_lines)}"


def _format_numbered_comment(descriptions: Sequence[str]) -> str:
    """Format `descriptions` with their indexes, as lines inside a C comment."""
    return "\n".join(f" * {index:5}  {description}" for index, description in enumerate(descriptions))


def _quote_text(text: str) -> str:
    """Return `text` as an ASCII JSON string that has no comment delimiter and no trigraph."""
    if len(text) > _MAX_COMMENT_TEXT_LENGTH:
        text = f"{text[:_MAX_COMMENT_TEXT_LENGTH]}..."
    return re.sub(r"\*(?=/)|(?<=/)\*|\?(?=\?)", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text))
