"""Print docs/config.md from the declaration of the settings: `python scripts/config_reference.py`."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any

from mpigbdt.config import settings
from mpigbdt.objectives.registry import OBJECTIVES

_INTRODUCTION = """\
<!-- Generated from mpigbdt/config/settings.py: python scripts/config_reference.py > docs/config.md -->
# Config

A job is one YAML file. Only `data.train` and `data.target` are required.

```yaml
# robust.yaml
data:
  train: houses.csv
  target: price
  ignore: id
model:
  objective: huber
  rounds: 300
output: robust.json
```

Arguments of the form `section.key=value` replace the file's settings. The value is YAML, and an empty one
restores the default.

```sh
mpigbdt train robust.yaml model.rounds=20 'data.ignore=[id, sold]'
```

| Kind of value | How to write it |
|---|---|
| Path | Relative to the config file, or in an argument to the working directory. `~` is the home directory. |
| Column | A name, or a position from 0, where -1 is the last. `3` is a position and `"3"` a name. |
| List | `[a, b]`. A single item needs no brackets. |
| Duration | Seconds, `90s`, `5m`, `1h30m`, `11:30:00` or `2-00:00:00`. |
| Text | As it is: `no`, `on` and `007` stay text where text is expected. |

The whole config is checked before any data is read. An unknown or repeated key is an error, and so is an
output that would overwrite an input. The error for a parameter of LightGBM, XGBoost, CatBoost or scikit-learn
names the key with the same purpose, or says that it is not supported. A config file holds at most 1 MiB, or
2 MiB with its YAML aliases expanded, and a list in it at most 100,000 items. Nothing under `run` changes the
model. [Data files](data.md) explains how columns are read."""
_MAX_DISPLAYED_BOUND = 2**31  # Larger bounds only prevent integer overflow.
_OPERATOR_BY_BOUND = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render_reference_page() -> str:
    """Return the Markdown text of docs/config.md, with one table for each section."""
    descriptions = dict(_iter_descriptions())
    lines = [_INTRODUCTION]
    for name, section in (settings.SECTIONS | {"output": settings.Config}).items():
        lines += ["", f"## {name}", "", "| Key | Default | Values | Meaning |", "|---|---|---|---|"]
        properties = section.model_json_schema()["properties"]
        if "objective" in properties:
            properties["objective"]["enum"] = list(OBJECTIVES)
        for key in sorted(properties.keys() - settings.SECTIONS.keys(), key=[*descriptions].index):
            field = section.model_fields[key]
            default = "required" if field.is_required() else _format_code(properties[key].get("default"))
            allowed_values = _format_allowed_values(properties[key])
            lines.append(f"| `{key}` | {default} | {allowed_values} | {descriptions[key]} |")
    return "\n".join(lines)


def _iter_descriptions() -> Iterator[tuple[str, str]]:
    """Yield each key with the string below it. Pydantic could collect these, but would at every start-up."""
    classes = [node for node in ast.parse(inspect.getsource(settings)).body if isinstance(node, ast.ClassDef)]
    for node in sorted(classes, key=lambda node: node.name == "ReadSettings"):
        for key, next_statement in itertools.pairwise(node.body):
            match key, next_statement:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, " ".join(text.split())


def _format_allowed_values(schema: dict[str, Any]) -> str:
    """Return the choices or bounds that the JSON schema of a key allows, as text for a table cell."""
    if "anyOf" in schema:
        return ", ".join(filter(None, map(_format_allowed_values, schema["anyOf"])))
    if "const" in schema and schema.get("type") == "boolean":
        return ""
    if choices := schema.get("enum", [True, False] if schema.get("type") == "boolean" else []):
        return ", ".join(map(_format_code, choices))
    bounds = [(operator, schema[bound]) for bound, operator in _OPERATOR_BY_BOUND.items() if bound in schema]
    return ", ".join(f"{operator} {limit:,}" for operator, limit in bounds if limit < _MAX_DISPLAYED_BOUND)


def _format_code(value: Any) -> str:
    """Return `value` as Markdown code, or an empty string if it is None or empty."""
    if value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    print(render_reference_page())
