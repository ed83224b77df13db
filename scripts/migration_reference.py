"""Update the generated part of docs/migrating.md from the parameter tables: run this without arguments."""

from collections.abc import Iterable
from pathlib import Path

from mpigbdt.config.peer_parameters import PeerParameter
from mpigbdt.config.settings import KEYS
from mpigbdt.conversion.base import Conversion
from mpigbdt.conversion.sources import CONVERSIONS

PAGE_PATH = Path(__file__).parents[1] / "docs" / "migrating.md"
_MARKER = "<!-- The rest is generated: python scripts/migration_reference.py -->"
_CONVERSION_TYPES = list(CONVERSIONS.values())


def render_page() -> str:
    """Return the text of the page, in which the part after the marker is generated anew."""
    lines = [PAGE_PATH.read_text(encoding="utf-8").partition(_MARKER)[0] + _MARKER]
    lines += ["", "## Parameter table", "", "Aliases work too. Defaults are in parentheses.", ""]
    lines += ["| Key | LightGBM | XGBoost |", "|---|---|---|"]
    for key in [*sorted(KEYS, key=lambda key: not key.startswith("model.")), ""]:
        cells = [_format_parameters(conversion_type, key) for conversion_type in _CONVERSION_TYPES]
        if any(cells):
            lines.append(f"| {f'`{key}`' if key else 'none'} | {' | '.join(cells)} |")

    lines += ["", "| Objective | LightGBM | XGBoost |", "|---|---|---|"]
    mappings = [conversion_type.objective_by_name for conversion_type in _CONVERSION_TYPES]
    for objective in dict.fromkeys(name for mapping in mappings for name in mapping.values()):
        cells = [
            _format_names(name for name in mapping if mapping[name] == objective) for mapping in mappings
        ]
        lines.append(f"| `{objective}` | {' | '.join(cells)} |")

    lines += ["", "## What has no equal here", "", "| | Parameters, except at their defaults | Objectives |"]
    lines.append("|---|---|---|")
    for conversion_type in _CONVERSION_TYPES:
        names = [entry.name for entry in conversion_type.parameters if entry.handling == "unsupported"]
        objectives = _format_names(conversion_type.nearest_objective_by_name)
        lines.append(f"| {conversion_type.library_name} | {_format_names(names)} | {objectives} |")
    return "\n".join(lines) + "\n"


def _format_parameters(conversion_type: type[Conversion], key: str) -> str:
    """Return the table cell with the library's parameters that are converted to `key`."""
    return "; ".join(
        _format_parameter(parameter)
        for parameter in conversion_type.parameters
        if parameter.handling == "converted" and parameter.key == key
    )


def _format_parameter(parameter: PeerParameter) -> str:
    """Return the name of `parameter`, with any default and remark."""
    default = "" if parameter.default in (None, "") else f" ({str(parameter.default).lower()})"
    remark = f": {parameter.remark}" if parameter.remark else ""
    return f"`{parameter.name}`{default}{remark}"


def _format_names(names: Iterable[str]) -> str:
    """Return `names` as Markdown code, separated by commas."""
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
