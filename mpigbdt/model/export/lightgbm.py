"""The exporter for LightGBM's text format."""

from pathlib import Path
from typing import TYPE_CHECKING, override

from mpigbdt.model.export.base import Exporter

if TYPE_CHECKING:
    from mpigbdt.compiled.types import Array
    from mpigbdt.model.ensemble import Ensemble


class LightGBMExporter(Exporter):
    """Writes a model file that `lightgbm.Booster` loads."""

    name = "lightgbm"
    description = "LightGBM's text format"
    computes_derived_features = False

    @override
    def serialize_files(self, ensemble: Ensemble, codes_json: str, path: Path) -> dict[Path, bytes]:
        from mpigbdt.model.export.lightgbm_text import to_lightgbm_text

        return {path: to_lightgbm_text(ensemble).encode()}

    @override
    def adjust_input_matrix(self, matrix: Array, ensemble: Ensemble) -> None:
        from mpigbdt.model.export.lightgbm_inputs import preserve_positive_values

        preserve_positive_values(matrix, ensemble.forest)
