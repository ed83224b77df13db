"""Build a float64 ONNX graph from a TreeEnsemble operator, the initial score and the inverse link."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial, partialmethod, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from mpigbdt.dataset.derived import FORMULAS, KEY_BASE, DerivedFeature
from mpigbdt.dataset.schema import OFFSET_ROLES
from mpigbdt.errors import InputError
from mpigbdt.model.ensemble import Ensemble
from mpigbdt.model.export.output_transform import OutputTransform, get_output_transform
from mpigbdt.model.tree import LEAF
from mpigbdt.version import __version__

# The node modes of TreeEnsemble.
_BRANCH_LEQ = 0
_BRANCH_MEMBER = 6
_MAX_FILE_BYTES = 2**31 - 1  # The limit of Protocol Buffers.
_OPSET_VERSION = 21
_ML_OPSET_VERSION = 5


class _GraphBuilder:
    """Collects the nodes of an ONNX graph. Tensors are referred to by name."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def add_node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output, which is generated unless `output` is set."""
        output = output or f"step_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_constant(self, values: Any) -> str:
        """Append a float64 constant, and return its name."""
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(values, np.float64)))


@dataclass(frozen=True)
class _SymbolicColumn:
    """A tensor [rows, columns], whose arithmetic operators append nodes to `graph`."""

    graph: _GraphBuilder
    name: str

    def apply_operator(
        self, operator: str, *operands: _SymbolicColumn | float, **attributes: Any
    ) -> _SymbolicColumn:
        """Append the ONNX `operator` on this column and `operands`, and return its result."""
        operand_names = [
            operand.name if isinstance(operand, _SymbolicColumn) else self.graph.add_constant(operand)
            for operand in operands
        ]
        result_name = self.graph.add_node(operator, self.name, *operand_names, **attributes)
        return _SymbolicColumn(self.graph, result_name)

    __add__ = partialmethod(apply_operator, "Add")
    __sub__ = partialmethod(apply_operator, "Sub")
    __mul__ = partialmethod(apply_operator, "Mul")
    __truediv__ = partialmethod(apply_operator, "Div")
    to_double = partialmethod(apply_operator, "Cast", to=TensorProto.DOUBLE)

    def __rtruediv__(self, dividend: float) -> _SymbolicColumn:
        """Divide the constant `dividend` by this column."""
        return _SymbolicColumn(self.graph, self.graph.add_constant(dividend)) / self

    def __floordiv__(self, divisor: float) -> _SymbolicColumn:
        """Divide as `numpy.floor_divide` does, for `divisor` > 0.

        Floor(Div) differs from it where the quotient underflows or is rounded to an integer.
        """
        remainder = self.apply_operator("Mod", divisor, fmod=1)
        is_negative = remainder.apply_operator("Less", 0).to_double()
        quotient = (self - remainder) / divisor - is_negative
        floor = quotient.apply_operator("Floor")
        return floor + (quotient - floor).apply_operator("Greater", 0.5).to_double()


def to_onnx_bytes(model: Ensemble, codes_json: str) -> bytes:
    """Return the ONNX file for `model`, which has no shared trees, with `codes_json` as its metadata."""
    graph = _GraphBuilder()
    input_widths = {"features": len(model.schema.features)}
    scores, constant_scores = _add_trees(graph, model)
    for role in OFFSET_ROLES:
        if role in model.schema.roles:
            input_widths[role] = 1
            offset = graph.add_node("Log", role) if role == "exposure" else role
            scores = graph.add_node("Add", scores, offset)
    graph.add_node("Add", scores, graph.add_constant(constant_scores + model.base_score), output="raw")
    transform = get_output_transform(model.objective)
    prediction_name = "probabilities" if model.classes or model.schema.target_classes else "prediction"
    _add_output_transform(graph, transform, prediction_name)
    output_widths = {prediction_name: len(transform.columns), "raw": model.output_count}

    onnx_model = helper.make_model_gen_version(
        helper.make_graph(
            graph.nodes, "mpigbdt", _declare_tensors(input_widths), _declare_tensors(output_widths)
        ),
        opset_imports=[
            helper.make_opsetid("", _OPSET_VERSION),
            helper.make_opsetid("ai.onnx.ml", _ML_OPSET_VERSION),
        ],
        producer_name="mpigbdt",
        producer_version=__version__,
    )
    helper.set_model_props(onnx_model, {"codes": codes_json})
    if onnx_model.ByteSize() > _MAX_FILE_BYTES:
        raise InputError(
            f"the exported model has {onnx_model.ByteSize():,} bytes, but an ONNX file holds at most 2 GB"
        )
    return onnx_model.SerializeToString()


def _declare_tensors(widths: dict[str, int]) -> list[Any]:
    """Declare a float64 tensor [rows, width] for each name in `widths`."""
    return [
        helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["rows", width])
        for name, width in widths.items()
    ]


def _add_derived_features(graph: _GraphBuilder, model: Ensemble) -> str:
    """Add the nodes that compute the derived features, and return the tensor [rows, features + derived]."""

    @cache
    def get_input_column(feature_index: int) -> _SymbolicColumn:
        """Return a feature with -0.0 replaced by 0.0, as `DerivedFeature` reads it."""
        indexes = graph.add_node("Constant", value_ints=[feature_index])
        column = _SymbolicColumn(graph, graph.add_node("Gather", "features", indexes, axis=1))
        # Adding 0.0 would do the same, but graph optimizers remove that addition.
        return column.apply_operator("Equal", 0).apply_operator("Where", 0, column)

    column_names = []
    for feature in model.derived:
        formula = FORMULAS.get(feature.operation, partial(_add_statistic_lookup, feature))
        column_names.append(formula(*map(get_input_column, feature.inputs)).name)
    return graph.add_node("Concat", "features", *column_names, axis=1) if column_names else "features"


def _add_statistic_lookup(feature: DerivedFeature, *code_columns: Any) -> _SymbolicColumn:
    """Add the nodes that look up the statistic `feature` for the categories in `code_columns`."""
    digits = [codes.apply_operator("IsNaN").apply_operator("Where", 0, codes + 1) for codes in code_columns]
    key = reduce(lambda high, low: high * KEY_BASE + low, digits).apply_operator("Cast", to=TensorProto.INT64)
    # An unknown key gets the index -1, which selects the 0 that is appended to the values.
    value_index = key.apply_operator(
        "LabelEncoder",
        domain="ai.onnx.ml",
        default_int64=-1,
        keys_int64s=feature.keys.tolist(),
        values_int64s=range(len(feature.keys)),
    )
    values = _SymbolicColumn(key.graph, key.graph.add_constant(np.append(feature.values, 0)))
    return values.apply_operator("Gather", value_index)


def _add_output_transform(graph: _GraphBuilder, transform: OutputTransform, output_name: str) -> None:
    """Add the nodes that turn the tensor `raw` into the predictions `output_name`."""

    def select_columns(tensor: str, indexes: Iterable[int]) -> str:
        """Return the tensor of the columns `indexes` of `tensor`."""
        return graph.add_node("Gather", tensor, graph.add_node("Constant", value_ints=[*indexes]), axis=1)

    columns = transform.columns
    scores = _SymbolicColumn(graph, select_columns("raw", (column.score_index for column in columns)))
    scores *= _SymbolicColumn(graph, graph.add_constant([column.scale for column in columns]))
    predictions = scores.name
    for function in sorted({column.function for column in columns} - {"identity"}):
        mask = numpy_helper.from_array(np.array([column.function == function for column in columns]))
        if function == "exp":
            values = scores.apply_operator("Exp")
        else:  # Unlike the operator Sigmoid, this keeps the relative precision of small probabilities.
            odds = (scores * -1 if function == "sigmoid" else scores).apply_operator("Exp")
            values = (odds + 1).apply_operator("Reciprocal")
        predictions = graph.add_node(
            "Where", graph.add_node("Constant", value=mask), values.name, predictions
        )
    for group in transform.sorted_groups:
        # TopK sorts if it selects all columns. Its results are appended, and then replace the unsorted ones.
        inputs = [select_columns(predictions, group), graph.add_node("Constant", value_ints=[len(group)])]
        sorted_name = f"sorted_{group.start}"
        graph.nodes.append(helper.make_node("TopK", inputs, [sorted_name, f"order_{group.start}"], largest=0))
        indexes = [
            len(columns) + group.index(index) if index in group else index for index in range(len(columns))
        ]
        predictions = select_columns(graph.add_node("Concat", predictions, sorted_name, axis=1), indexes)
    graph.add_node("Softmax" if transform.is_softmax else "Identity", predictions, output=output_name)


def _add_trees(graph: _GraphBuilder, model: Ensemble) -> tuple[str, Any]:
    """Add the TreeEnsemble operator.

    Return the name of its output, and the sum [outputs] of the single-leaf trees, which it cannot hold.
    """
    forest = model.forest
    is_split = forest.left != LEAF
    node_outputs = np.repeat(np.arange(len(model.trees)) % model.output_count, np.diff(forest.tree_offsets))
    roots = forest.tree_offsets[:-1]
    split_roots = roots[is_split[roots]]
    leaf_roots = roots[~is_split[roots]]
    constant_scores = np.bincount(node_outputs[leaf_roots], forest.value[leaf_roots], model.output_count)
    if not split_roots.size:
        # TreeEnsemble needs a split, so compute zeros [rows, 1] without it.
        is_nan = graph.add_node("Cast", graph.add_node("IsNaN", "features"), to=TensorProto.DOUBLE)
        zero_weights = graph.add_constant([[0.0]] * len(model.schema.features))
        return graph.add_node("MatMul", is_nan, zero_weights), constant_scores

    is_leaf = ~is_split
    is_leaf[leaf_roots] = False
    node_ids = np.where(is_split, np.cumsum(is_split), np.cumsum(is_leaf)) - 1
    left = forest.left[is_split]
    is_categorical = forest.bitset_offsets[is_split] > 0
    tensor_attributes = {
        "nodes_modes": np.where(is_categorical, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
        "nodes_splits": forest.threshold[is_split],
        "leaf_weights": forest.value[is_leaf],
    }
    # NaN terminates each set. An empty set cannot be written, so it gets -1, which is no level's code.
    level_sets = [tree.categories[node] for tree in model.trees for node in sorted(tree.categories)]
    if level_sets:
        tensor_attributes["membership_values"] = np.concatenate(
            [values for levels in level_sets for values in (levels if levels.size else [-1], [np.nan])]
        )
    list_attributes = {
        "tree_roots": node_ids[split_roots],
        "nodes_featureids": forest.feature[is_split],
        "nodes_missing_value_tracks_true": forest.missing_left[is_split],
        "nodes_truenodeids": node_ids[left],
        "nodes_trueleafs": is_leaf[left],
        "nodes_falsenodeids": node_ids[left + 1],
        "nodes_falseleafs": is_leaf[left + 1],
        "leaf_targetids": node_outputs[is_leaf],
    }
    attributes = {name: numpy_helper.from_array(array) for name, array in tensor_attributes.items()}
    attributes |= {name: array.astype(np.int64).tolist() for name, array in list_attributes.items()}
    features = _add_derived_features(graph, model)
    scores = graph.add_node(
        "TreeEnsemble", features, domain="ai.onnx.ml", n_targets=model.output_count, **attributes
    )
    return scores, constant_scores
