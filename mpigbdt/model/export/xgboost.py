"""The exporter for XGBoost's JSON format."""

from pathlib import Path
from typing import TYPE_CHECKING, override

from mpigbdt.model.export.base import Exporter

if TYPE_CHECKING:
    from mpigbdt.compiled.types import Array
    from mpigbdt.model.ensemble import Ensemble


class XGBoostExporter(Exporter):
    """Writes a model file that `xgboost.Booster` loads."""

    name = "xgboost"
    description = "XGBoost's JSON format"
    computes_derived_features = False

    @override
    def serialize_files(self, ensemble: Ensemble, codes_json: str, path: Path) -> dict[Path, bytes]:
        from mpigbdt.model.export.xgboost_json import to_xgboost_json

        return {path: to_xgboost_json(ensemble)}

    @override
    def adjust_input_matrix(self, matrix: Array, ensemble: Ensemble) -> None:
        from mpigbdt.model.export.xgboost_inputs import round_to_float32

        round_to_float32(matrix, ensemble)
