"""The exporter for ONNX."""

from pathlib import Path
from typing import TYPE_CHECKING, override

from mpigbdt.extras import require_library
from mpigbdt.model.export.base import Exporter

if TYPE_CHECKING:
    from mpigbdt.model.ensemble import Ensemble

MIN_ONNXRUNTIME_VERSION = "1.32"  # The lower bound of the `test` extra in pyproject.toml.


class OnnxExporter(Exporter):
    """Writes an ONNX graph. Only `serialize_files` needs the `onnx` package."""

    name = "onnx"
    description = f"ONNX for onnxruntime {MIN_ONNXRUNTIME_VERSION} or later"
    computes_derived_features = True
    usage_note = (
        f"Run this model with onnxruntime {MIN_ONNXRUNTIME_VERSION} or later. Earlier releases may fail."
    )

    @override
    def serialize_files(self, ensemble: Ensemble, codes_json: str, path: Path) -> dict[Path, bytes]:
        require_library("onnx", "onnx")
        from mpigbdt.model.export.onnx_graph import to_onnx_bytes

        return {path: to_onnx_bytes(ensemble, codes_json)}
