"""Format a model as the constants, array initializers and formulas of `templates/predictor.c.in`."""

import inspect
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partialmethod
from itertools import batched, pairwise

import numpy as np

from mpigbdt.dataset.derived import FORMULAS, KEY_BASE
from mpigbdt.errors import InputError
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.output_transform import OutputTransform
from mpigbdt.model.forest import Forest
from mpigbdt.model.tree import LEAF

_WORD_BITS = 64
# The first word of `bitsets` serves the numeric splits, whose codes are 0 for present and 1 for missing.
_NUMERIC_WORD = 0b0010
_MISSING_LEFT_BIT_OFFSET = 0
_MISSING_RIGHT_BIT_OFFSET = 2
_MAX_BITSET_BITS = 2**32
_MAX_NODE_COUNT = 2**31 - 1
_ENTRIES_PER_LINE = 4
_NO_PREVIOUS_COLUMN = -1
_NON_FINITE_CONSTANTS = {"inf": "HUGE_VAL", "-inf": "-HUGE_VAL", "nan": "NAN"}


def format_tables(model: Ensemble, transform: OutputTransform) -> dict[str, object]:
    """Return the value of each placeholder of the C template that describes the trees, columns or outputs."""
    has_computed_columns = bool(model.derived) or any(feature.has_levels for feature in model.schema.features)
    return {
        "feature_count": len(model.schema.features),
        "has_offset": int("offset" in model.schema.roles),
        "has_exposure": int("exposure" in model.schema.roles),
        "has_computed_columns": int(has_computed_columns),
        "is_softmax": int(transform.is_softmax),
        "key_base": KEY_BASE,
        "tree_count": len(model.trees),
        "base_scores": _join_entries(map(_format_double, model.base_score)),
        "outputs": _format_outputs(transform),
        "formula_names": ", ".join(map(str.upper, FORMULAS)),
        "formula_cases": "\n".join(map(_format_formula_case, FORMULAS)),
        **_format_columns(model, model.forest.used_features.tolist() if has_computed_columns else [0]),
        **_format_forest(model.forest, has_computed_columns),
    }


def _format_forest(forest: Forest, has_computed_columns: bool) -> dict[str, object]:
    """Format the roots, splits, bitsets and leaves. Splits and leaves are numbered separately."""
    bit_count = _WORD_BITS + 8 * len(forest.bitsets)
    if len(forest.left) > _MAX_NODE_COUNT or bit_count > _MAX_BITSET_BITS:
        raise InputError(
            f"the model has {len(forest.left):,} nodes and {bit_count:,} bits of category sets, but the C "
            f"export holds at most {_MAX_NODE_COUNT:,} and {_MAX_BITSET_BITS:,}. Export fewer with --rounds."
        )
    is_split = forest.left != LEAF
    node_ids = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    numeric_bit_offsets = np.where(forest.missing_left, _MISSING_LEFT_BIT_OFFSET, _MISSING_RIGHT_BIT_OFFSET)
    bit_offsets = np.where(forest.bitset_offsets > 0, _WORD_BITS + forest.bitset_offsets, numeric_bit_offsets)
    columns = forest.used_features.searchsorted(forest.feature) if has_computed_columns else forest.feature
    left = forest.left[is_split]
    splits = map(
        "{{{},{},{},{{{},{}}}}}".format,
        map(_format_double, forest.threshold[is_split].tolist()),
        bit_offsets[is_split].tolist(),
        columns[is_split].tolist(),
        node_ids[left + 1].tolist(),
        node_ids[left].tolist(),
        strict=True,
    )
    words = np.pad(forest.bitsets, (0, -len(forest.bitsets) % 8)).view("<u8")
    leaf_values = forest.value.reshape(-1, forest.leaf_width)[~is_split]
    return {
        "leaf_width": forest.leaf_width,
        "roots": _join_entries(map(str, node_ids[forest.tree_offsets[:-1]].tolist())) or "0",
        "splits": ",\n".join(splits) or "{0,0,0,{0,0}}",
        "bitsets": _join_entries(map(hex, [_NUMERIC_WORD, *words.tolist()])),
        "leaf_values": _join_entries(map(_format_double, leaf_values.ravel().tolist())) or "0",
    }


def _format_columns(model: Ensemble, feature_indexes: list[int]) -> dict[str, str]:
    """Format a column for each of `feature_indexes`, which count derived features too, and its tables."""
    features = model.schema.features
    columns = []
    level_codes: list[int] = []
    statistics: list[str] = []
    for index in feature_indexes:
        if index < len(features):
            inputs: tuple[int, ...] = (index,)
            operation: str = features[index].kind if features[index].has_levels else "numeric"
            table_start = len(level_codes)
            if operation == "categorical":
                level_codes += model.forest.codes[
                    slice(*model.forest.code_offsets[index : index + 2])
                ].tolist()
            table_stop = len(level_codes)
        else:
            derived = model.derived[index - len(features)]
            inputs = derived.inputs
            operation = derived.operation if derived.operation in FORMULAS else "statistic"
            table_start = len(statistics)
            statistics += [
                f"{{{key},{_format_double(value)}}}"
                for key, value in zip(derived.keys, derived.values, strict=True)
            ]
            table_stop = len(statistics)
        first = inputs[0]
        last = inputs[-1]
        columns.append(
            f"{{{operation.upper()},{len(inputs)},{{{first},{last}}},"
            f"{{{len(features[first].levels)},{len(features[last].levels)}}},{table_start},{table_stop}}}"
        )
    return {
        "columns": ",\n".join(columns),
        "level_codes": _join_entries(map(str, level_codes)) or "0",
        "statistics": _join_entries(statistics) or "{0,0}",
    }


def _format_outputs(transform: OutputTransform) -> str:
    """Format an `Output` for each column of `transform`."""
    previous_columns = {
        index: previous for group in transform.sorted_groups for previous, index in pairwise(group)
    }
    return ",\n".join(
        f"{{{column.function.upper()},{_format_double(column.scale)},{column.score_index},"
        f"{previous_columns.get(index, _NO_PREVIOUS_COLUMN)}}}"
        for index, column in enumerate(transform.columns)
    )


@dataclass(frozen=True)
class _SymbolicDouble:
    """A C variable, whose arithmetic operators append the declaration of their result to `statements`."""

    statements: list[str]
    name: str

    def apply_operator(self, expression_format: str, operand: _SymbolicDouble | float) -> _SymbolicDouble:
        """Declare and return the value of `expression_format` for this variable and `operand`."""
        operand_text = operand.name if isinstance(operand, _SymbolicDouble) else repr(float(operand))
        name = f"t{len(self.statements)}"
        self.statements.append(f"const double {name} = {expression_format.format(self.name, operand_text)};")
        return _SymbolicDouble(self.statements, name)

    __add__ = partialmethod(apply_operator, "{} + {}")
    __sub__ = partialmethod(apply_operator, "{} - {}")
    __mul__ = partialmethod(apply_operator, "multiply({}, {})")
    __truediv__ = partialmethod(apply_operator, "{} / {}")
    __rtruediv__ = partialmethod(apply_operator, "{1} / {0}")
    __floordiv__ = partialmethod(apply_operator, "floor_divide({}, {})")


def _format_formula_case(operation: str) -> str:
    """Format the `case` of `apply_formula` that computes `FORMULAS[operation]`, by tracing that function."""
    formula = FORMULAS[operation]
    statements: list[str] = []
    input_count = len(inspect.signature(formula).parameters)
    result = formula(*(_SymbolicDouble(statements, f"x{index}") for index in range(input_count)))
    # A formula may compute values that it does not return, and compilers warn of unused variables.
    required_statements = [f"return {result.name};"]
    for index, statement in reversed(list(enumerate(statements))):
        if re.search(rf"\bt{index}\b", "".join(required_statements)):
            required_statements.insert(0, statement)
    body = "".join(f"        {statement}\n" for statement in required_statements)
    return f"    case {operation.upper()}: {{\n{body}    }}"


def _format_double(value: float) -> str:
    """Format `value` as an exact C constant. A hexadecimal one does not depend on the compiler's rounding."""
    return float(value).hex() if math.isfinite(value) else _NON_FINITE_CONSTANTS[str(value)]


def _join_entries(entries: Iterable[str]) -> str:
    """Join `entries` with commas, on lines of `_ENTRIES_PER_LINE`."""
    return ",\n".join(map(",".join, batched(entries, _ENTRIES_PER_LINE, strict=False)))
