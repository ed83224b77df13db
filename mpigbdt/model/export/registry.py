"""The registry of export formats."""

from mpigbdt.errors import InputError
from mpigbdt.model.export import c, lightgbm, onnx, xgboost
from mpigbdt.model.export.base import Exporter

EXPORTERS: dict[str, Exporter] = {
    exporter.name: exporter
    for exporter in (
        lightgbm.LightGBMExporter(),
        onnx.OnnxExporter(),
        c.CExporter(),
        xgboost.XGBoostExporter(),
    )
}


def get_exporter(format_name: str) -> Exporter:
    """Return the exporter named `format_name`, or raise `InputError` if there is none."""
    for exporter in EXPORTERS.values():
        if exporter.name == format_name:
            return exporter
    raise InputError(f"the export format must be one of {', '.join(EXPORTERS)}, not {format_name!r}")
