"""The exporter for C and Fortran."""

from pathlib import Path
from typing import TYPE_CHECKING, override

from mpigbdt.model.export.base import Exporter

if TYPE_CHECKING:
    from mpigbdt.model.ensemble import Ensemble


class CExporter(Exporter):
    """Writes a C99 source file, its header, and a Fortran module that declares its functions."""

    name = "c"
    description = "C99 source with a header and a Fortran module"
    computes_derived_features = True
    has_offset_columns = True
    supports_shared_trees = True

    @override
    def serialize_files(self, ensemble: Ensemble, codes_json: str, path: Path) -> dict[Path, bytes]:
        from mpigbdt.model.export.c_source import to_c_files

        return to_c_files(ensemble, path)
