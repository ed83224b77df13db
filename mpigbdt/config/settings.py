"""Every setting with its type and meaning, declared once for validation and for docs/config.md."""

from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field

from mpigbdt.config.field_types import (
    Alphas,
    Auto,
    Column,
    Delimiter,
    Direction,
    Duration,
    Encoding,
    Metrics,
    MissingTokens,
    OneOrMore,
    Recipes,
    RoundCount,
    SampleFraction,
    Targets,
    Text,
    TextOrObject,
)

# These keys of the section `data` name a column.
ROLES = ("target", "event", "weight", "offset", "exposure", "group", "split_by", "time")


class SettingTrait(Enum):
    """A property of a model setting, declared in its annotation. See `ModelSettings.get_keys`."""

    RANDOMIZES_TREES = auto()  # A flag that does so when true, or a sample fraction that does so below 1.
    LOSS_PARAMETER = auto()  # Only the objectives that list it in `parameter_names` read it.
    MAY_CHANGE_ON_RESUME = auto()  # Every other setting must have the value that the checkpoint records.
    INHERITED_FROM_INIT_MODEL = auto()  # Its `auto` stands for the value that `model.init_model` records.


class Section(BaseModel):
    """The base class of a config's sections. The string below each field is its entry in docs/config.md."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class ReadSettings(Section):
    """The settings for reading a data file. Those that are None are detected from the file."""

    format: Literal["csv", "tsv", "parquet", "libsvm", "arrow", "numpy", "hdf5", "netcdf", "root"] | None = (
        None
    )
    "The files' format. Detected from their content."
    table: Text | None = None
    """The HDF5 or NetCDF group or dataset, the ROOT tree, or the array of an `.npz` file. By default the only
    table."""
    header: bool | None = None
    "Whether the first row names the columns. Detected."
    columns: OneOrMore[Text] = []
    "The names of the columns of a file without a header."
    delimiter: Delimiter | None = None
    "One character, or `tab` or `space`. Detected among comma, semicolon, tab, pipe and space."
    decimal: Literal[".", ","] | None = None
    "The decimal mark. Detected."
    skip_rows: int | None = Field(None, ge=0, le=10_000)
    "Lines to skip at the top of each text file. Titles above the header are detected."
    encoding: Encoding = "utf-8"
    "The encoding of text files, such as `cp1252` or `utf-16`."
    missing: MissingTokens | None = None
    """The tokens for a missing value, such as `[-999, unknown]`. In text columns they replace the default
    tokens, so `[]` makes `NA` a category. The model stores them."""
    day_first: bool | None = None
    "Whether `01/02/2024` is the first of February. Detected from the column's other dates."
    first_index: Literal[0, 1] | None = None
    "The index of the first feature in a LibSVM file. Detected."
    totals: Literal["refuse", "keep"] = "refuse"
    "Whether rows of a text file that look like a spreadsheet's totals are an error, or are kept."


class DataSettings(ReadSettings):
    """The section `data`: the input files, and the roles of their columns."""

    train: OneOrMore[TextOrObject] = Field(min_length=1)
    "The training data: a file, a glob, a directory of shards, or a list of them. In Python, also a table."
    target: Targets
    "The column to predict, or a list of them."
    event: Column | None = None
    "For survival: the column that is 1 where the target time ended in the event, and 0 where it is censored."
    valid: OneOrMore[TextOrObject] = []
    "Validation data, with the columns of `train`."
    valid_fraction: float | None = Field(None, gt=0, lt=1)
    "Hold out this fraction of `train` for validation, instead of `valid`."
    sample_fraction: SampleFraction = 1.0
    "Load only this fraction of the rows of `train`, or of its `split_by` groups or queries."
    weight: Column | None = None
    "The column of row weights, which may be negative. Rows of weight 0 are excluded."
    offset: Column | None = None
    "A column that is added to the raw score. Prediction needs it too."
    exposure: Column | None = None
    "A column whose logarithm is added to the raw score of a loss with a log link. Prediction needs it too."
    group: Column | None = None
    "The column of query ids, for ranking. LibSVM files contain theirs."
    positive: Text | None = None
    "The positive class of a binary target. By default the last in sorted order."
    split_by: Column | None = None
    "A column whose groups are never divided by holdouts and folds. It is not a feature."
    time: Column | None = None
    "A column of dates or numbers: holdouts and folds test only on later rows. A feature unless ignored."
    features: Annotated[OneOrMore[Column], Field(min_length=1)] | None = None
    "The only columns to use as features; by default all. It takes wildcards, such as `Jet_*`."
    ignore: OneOrMore[Column] = []
    "Columns that are not features. It takes wildcards too."
    categorical: OneOrMore[Column] = []
    "Columns to treat as categories. Text columns are categorical without being listed."
    numeric: OneOrMore[Column] = []
    "Columns to keep as numbers, whatever their names suggest."

    @property
    def targets(self) -> list[Column]:
        """The target columns, as a list even if there is only one."""
        return self.target if isinstance(self.target, list) else [self.target]


class ModelSettings(Section):
    """The section `model`, as a config requests it and as a model file stores it. It may hold `auto`."""

    objective: Annotated[TextOrObject, SettingTrait.INHERITED_FROM_INIT_MODEL] = "auto"
    """The loss. `auto` is `logistic` for two distinct labels, `softmax` for other text labels or a
    categorical type, and otherwise `squared_error`. With `data.exposure` it is `poisson` for integers,
    else `tweedie`. With `data.event` it is `cox`. In Python, also a function."""
    alpha: Annotated[Alphas, SettingTrait.LOSS_PARAMETER] = 0.9
    """The quantile that `quantile` predicts, or a list of them. Also the quantile of the residuals at which
    `huber` turns linear, and that of the metric `pinball`. An error where none of them is used."""
    calibrate: bool | Auto = "auto"
    """Fit on held-out rows the shift that gives each `quantile` its nominal coverage, the deviation of
    `normal`, or the scale of `aft`. `auto` is true where rows are held out for stopping."""
    multi_output: Annotated[Literal["shared", "separate", "auto"], SettingTrait.INHERITED_FROM_INIT_MODEL] = (
        "auto"
    )
    "For multiple outputs: `shared` grows one tree per round for all of them, `separate` one for each."
    tweedie_power: Annotated[float, SettingTrait.LOSS_PARAMETER] = Field(1.5, gt=1, lt=2)
    "The variance power of `tweedie`. An error with any other objective."
    rounds: Annotated[RoundCount | Auto, SettingTrait.MAY_CHANGE_ON_RESUME] = "auto"
    "The total number of boosting rounds, also when resuming. `auto` finds the number on held-out rows."
    preset: Literal["balanced", "fast"] = "balanced"
    """What `rounds: auto` spends. `balanced` runs the trials. `fast` runs none, at a higher learning rate,
    for a small model."""
    learning_rate: Annotated[float, Field(gt=0, le=10)] | Auto = "auto"
    "The factor by which each tree's leaf values are multiplied."
    max_depth: Annotated[int, Field(ge=0, le=1_000)] | Auto = "auto"
    "The maximum depth of a tree; 0 is no limit."
    method: Literal["exact", "hist"] = "exact"
    "`exact` finds the best of all thresholds, `hist` the best of the bins' edges."
    max_bins: int = Field(255, ge=2, le=65_000)
    "The maximum number of bins per feature, for `hist`."
    growth: Literal["depthwise", "leafwise"] = "depthwise"
    "Split a whole level at a time, or always the leaf with the highest gain."
    max_leaves: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    "The maximum number of leaves per tree; 0 is no limit. An `auto` depth allows at least this many."
    l2: Annotated[float, Field(ge=0)] | Auto = "auto"
    "The L2 penalty on leaf values (XGBoost's `lambda`). `auto` follows the scale of the weights and targets."
    l1: float = Field(0.0, ge=0)
    "The L1 penalty on leaf values (XGBoost's `alpha`)."
    min_gain: float = Field(0.0, ge=0)
    "The minimum gain for which a node is split (XGBoost's `gamma`)."
    min_child_weight: Annotated[float, Field(ge=0)] | Auto = "auto"
    "The minimum sum of weighted hessians in a leaf."
    min_samples_leaf: Annotated[int, Field(ge=1, lt=2**63)] | Auto = "auto"
    "The minimum number of rows in a leaf, whatever their weights."
    row_sample: Annotated[SampleFraction | Auto, SettingTrait.RANDOMIZES_TREES] = "auto"
    "The fraction of the rows that is sampled for each tree."
    sampling_method: Literal["uniform", "gradient"] = "uniform"
    """`uniform` draws every row with the probability `row_sample`. `gradient` draws that fraction with
    probabilities that follow the rows' gradients, and weights by their inverses."""
    feature_sample: Annotated[SampleFraction | Auto, SettingTrait.RANDOMIZES_TREES] = "auto"
    "The fraction of the features that each node may split on."
    feature_sample_per_tree: Annotated[SampleFraction, SettingTrait.RANDOMIZES_TREES] = 1.0
    "The fraction of the features that each tree samples for its nodes. The others cost no time."
    random_thresholds: Annotated[bool | Auto, SettingTrait.RANDOMIZES_TREES] = "auto"
    """Try one random threshold for each feature and node, in place of all. `auto` is false unless it wins a
    trial, which it gets only where `method` is unset."""
    derive: Recipes = "auto"
    """Features to derive: `none`, or any of `calendar`, `categories` and `pairs`. `auto` keeps those that win
    a trial."""
    seed: int = Field(0, ge=0, lt=2**63)
    "The random seed for samples, holdouts and folds."
    base_score: float | Auto = "auto"
    "The raw score before the first tree. `auto` is the constant that minimises the loss."
    class_weight: dict[Text, Annotated[float, Field(gt=0, le=1e50)]] | Literal["balanced"] | None = None
    "Multiplies the rows' weights: `{label: factor}`, or `balanced` to give each class the same total."
    init_model: TextOrObject | None = None
    "A model file to add `rounds` more rounds to, on this job's data. In Python, also a model."
    monotone: dict[Column, Direction] = {}
    "`{column: 1}` makes predictions non-decreasing in the column, and `{column: -1}` non-increasing."
    interactions: Annotated[list[OneOrMore[Column]], FailFast()] = []
    "Lists of the columns that may occur together on a path from the root."
    metrics: Metrics = []
    """Any of `rmse`, `mse`, `mae`, `mape`, `r2`, `gini`, `pinball`, `huber`, `deviance`, `logloss`,
    `exponential`, `accuracy`, `balanced_accuracy`, `f1`, `auc`, `average_precision`, `balance`, `ndcg@K`,
    `map@K`, `coverage`, `concordance`, `nll`, `weighted_rmse` and `relative_loss`; in Python, also
    functions. By default the objective's metric. The first decides early stopping."""
    early_stopping_rounds: int | None = Field(None, ge=1, lt=2**64)
    "Stop after this many rounds without a better validation score, and keep the best round."
    early_stopping_min_delta: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    """The relative improvement of the first metric that counts, for `early_stopping_rounds` and
    `rounds: auto`: 0.001 is 0.1%. `auto` is 0 unless `rounds` is `auto`, when `preset` decides it."""
    target_loss: float | None = None
    "Stop once the mean training loss is at most this value."

    @classmethod
    def get_keys(cls, trait: SettingTrait) -> list[str]:
        """Return the names of the settings that declare `trait`, in the order of their declaration."""
        return [key for key, field in cls.model_fields.items() if trait in field.metadata]

    @property
    def explicit_objective(self) -> str | None:
        """The name in `objective`, or None if the data decides the objective."""
        return None if self.objective == "auto" else self.objective

    @property
    def explicit_rounds(self) -> int | None:
        """The number in `rounds`, or None if it is to be found on held-out rows."""
        return None if self.rounds == "auto" else self.rounds

    @property
    def is_l2_pending(self) -> bool:
        """Whether `l2` is still to be chosen from the scale of the hessians."""
        return self.l2 == "auto"

    def __replace__(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Pydantic has this method too, but hides it from type checkers."""
        return self.model_copy(update=changes)


class RunSettings(Section):
    """The section `run`: parallelism, checkpoints and logging, none of which changes the model."""

    parallel: Literal["auto", "features", "rows"] = "auto"
    "Whether the hosts divide the features or the rows. Only with `auto` may a small table leave ranks idle."
    team_size: int | None = Field(None, ge=1, le=1_000_000)
    "The maximum number of ranks that share one copy of the data. By default all those of a host."
    threads: int | None = Field(None, ge=1, le=1024)
    "Threads per rank. By default one under a launcher, and otherwise every available core."
    checkpoint: Path | None = None
    "The checkpoint file. By default in the directory of `output`."
    checkpoint_every: Duration = 300.0
    "The time between checkpoints."
    time_limit: Duration | None = None
    "Save a checkpoint and exit with status 75 this long after the start."
    log: Path | None = None
    "A JSON Lines file that gets a line per round, with metrics and time by phase."

    @property
    def explicit_parallel(self) -> Literal["features", "rows"] | None:
        """The layout in `parallel`, or None if the job chooses it."""
        return None if self.parallel == "auto" else self.parallel


class Config(Section):
    """The validated settings of one job."""

    data: DataSettings
    model: ModelSettings = Field(default_factory=ModelSettings)
    run: RunSettings = Field(default_factory=RunSettings)
    output: Path | Literal[False] = Path("model.json")
    "The model file. In Python, `False` writes neither a model nor a checkpoint."


SECTIONS: dict[str, type[Section]] = {"data": DataSettings, "model": ModelSettings, "run": RunSettings}
KEYS = [*(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields), "output"]
