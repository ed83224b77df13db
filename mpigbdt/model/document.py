"""The structure of a model file, which both validates files and generates the published JSON Schema."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag
from pydantic.json_schema import GenerateJsonSchema

from mpigbdt.dataset.derived import FORMULAS, STATISTICS
from mpigbdt.dataset.numbered_names import MAX_NUMBERED_COLUMNS
from mpigbdt.dataset.schema import FeatureKind, Library
from mpigbdt.objectives.registry import CUSTOM_OBJECTIVE_NAME, OBJECTIVES

NODE_KEY_PATTERN = "^(0|[1-9][0-9]{0,8})$"

Index = Annotated[int, Field(ge=0, lt=2**31)]
IndexOrLeaf = Annotated[int, Field(ge=-1, lt=2**31)]
Role = Annotated[str, Field(pattern="^(target(_[1-9][0-9]*)?|event|weight|offset|exposure|group)$")]


class _StrictEntry(BaseModel):
    """A JSON object that is validated without type coercion, and whose numbers must be finite."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class FeatureEntry(_StrictEntry):
    """A column that the trees may split on."""

    name: str
    kind: FeatureKind
    levels: list[str] = Field(
        description="A categorical feature's values; splits store indexes into this list"
    )
    integer_coded: bool = Field(
        False, description="Whether a number is truncated to match a level, or else matches the level `other`"
    )


class NumberedEntry(_StrictEntry):
    """Since version 2, the numeric features column_N of a wide table, for `count` numbers from `first`."""

    first: int = Field(ge=0, le=1)
    count: int = Field(ge=1, le=MAX_NUMBERED_COLUMNS)
    left_out: list[Index] = Field(description="The ascending numbers of those that are not features")


class DerivedEntry(_StrictEntry):
    """Since version 2, a function of one or two features."""

    name: str
    operation: str = Field(json_schema_extra={"enum": [*FORMULAS, *STATISTICS]})
    inputs: list[Index] = Field(min_length=1, max_length=2, description="Indexes into `features`")
    output: Index = Field(0, description="The output that an `effect` is on")
    keys: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(
        [], description="The ascending category keys of a statistic"
    )
    values: list[float] = Field([], description="The statistic for each key. For any other it is 0")


class TreeEntry(_StrictEntry):
    """Lists with one entry per node. The root is node 0, and children come after their parent."""

    feature: list[IndexOrLeaf] = Field(
        min_length=1, description="An index into `features`, and then `derived`; -1 at a leaf"
    )
    left: list[IndexOrLeaf] = Field(
        description="The left child, and the next node is the right one; -1 at a leaf"
    )
    threshold: list[float] = Field(description="At a numeric split, values up to this go left")
    missing_left: list[Annotated[int, Field(ge=0, le=1)]] = Field(description="1 if missing values go left")
    value: list[float] | list[list[float]] = Field(
        description="What a leaf adds to the raw score. In a shared tree, a list by output, empty at a split"
    )
    gain: list[float] = Field(description="The gain of a split")
    cover: list[Annotated[float, Field(ge=0)]] = Field(description="The sum of the rows' hessians")
    count: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(description="The number of training rows")
    presence: list[Index] = Field(description="The nodes that send every present value left")
    categories: dict[Annotated[str, Field(pattern=NODE_KEY_PATTERN)], list[Index]] = Field(
        description="By node: the ascending indexes of the levels that go left"
    )


class TrialEntry(_StrictEntry):
    """One set of settings that `tune` tried."""

    trial: Index
    metric: str
    score: float | None = Field(description="Out of fold; null if the trial was dropped after its first fold")
    first_fold: float | None
    weight: float = Field(description="Its weight in the mix of fits")
    settings: dict[str, Any]


class Document(_StrictEntry):
    """An mpigbdt model."""

    format_version: Literal[1, 2, 3]
    objective: str = Field(json_schema_extra={"enum": [*OBJECTIVES, CUSTOM_OBJECTIVE_NAME]})
    features: Annotated[
        Annotated[list[FeatureEntry], Field(min_length=1), Tag("listed")]
        | Annotated[NumberedEntry, Tag("numbered")],
        Discriminator(lambda entry: "numbered" if isinstance(entry, dict) else "listed"),
    ]
    derived: list[DerivedEntry] = Field([], description="Splits index these after `features`")
    classes: list[str] = Field(
        description="The labels as in the training data, in order; empty unless a classifier"
    )
    positive: int = Field(ge=0, le=1, description="With two classes, the index of the positive one")
    target_classes: list[list[str]] = Field(
        [], description="For each of several two-class targets: its negative and its positive label"
    )
    columns: list[str] = Field(
        description="The training table's columns, in order, without numbered ones, which come second"
    )
    roles: dict[Role, str] = Field(description="The column that served as target, weight, offset and so on")
    missing: list[str] | None = Field(description="The tokens for a missing value, if training gave any")
    day_first: dict[str, bool] = Field(
        {}, description="By date feature: whether 01/02 was the first of February"
    )
    imported_from: Library | None = Field(None, description="The library that trained the model")
    absent_is_missing: bool = Field(
        False, description="Whether an entry that a sparse table omits is missing"
    )
    settings: dict[str, Any] = Field(description="The config's `model` section, with `auto` resolved")
    chosen: dict[str, bool | int | float | str | list[str]] = Field(
        description="What was chosen for each `auto` setting"
    )
    history: dict[str, dict[str, list[float | None]]] = Field(description="By data set and metric, per round")
    trials: list[TrialEntry] = Field([], description="What `tune` tried, the best first")
    data_hash: str = Field(description="A hash of the parsed training values")
    fitted: dict[str, list[float]] = Field({}, description="The parameters that survival curves need")
    base_score: list[float] = Field(min_length=1, description="The raw score before any tree, per output")
    trees: list[TreeEntry] = Field(description="Unless shared, tree t adds to output t modulo the outputs")


if __name__ == "__main__":  # python -m mpigbdt.model.document > docs/model.schema.json
    print(
        json.dumps({"$schema": GenerateJsonSchema.schema_dialect, **Document.model_json_schema()}, indent=1)
    )
