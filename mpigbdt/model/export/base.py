"""The interface of an export format."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from mpigbdt.compiled.types import Array
    from mpigbdt.model.ensemble import Ensemble


class Exporter(ABC):
    """An export format. To add one, subclass this in a new module and list it in `registry.EXPORTERS`.

    Every command imports the registry at start-up, so a subclass imports slow or optional modules
    inside its methods.
    """

    name: ClassVar[str]  # The value of `--format`.
    description: ClassVar[str]  # The text for `mpigbdt export --help`.
    computes_derived_features: ClassVar[bool]  # If False, they are input columns of the exported model.
    has_offset_columns: ClassVar[bool] = False  # Whether any offset and exposure follow the features.
    supports_shared_trees: ClassVar[bool] = False
    usage_note: ClassVar[str] = ""  # A line that each export logs.

    @abstractmethod
    def serialize_files(self, ensemble: Ensemble, codes_json: str, path: Path) -> dict[Path, bytes]:
        """Return the content of `path` and of any files beside it, by path.

        Raise `InputError` if the format cannot hold `ensemble`. Unless `supports_shared_trees` is set, that
        has one tree per output and round. Unless `computes_derived_features` is set, its derived features
        are ordinary features. `codes_json` is the content of FILE.codes.json.
        """

    def adjust_input_matrix(self, matrix: Array, ensemble: Ensemble) -> None:  # noqa: B027
        """Modify `matrix` [rows, features] in place so that the runtime routes it as `ensemble` does."""
