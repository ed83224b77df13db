"""The settings of a job. `jobs.config_loading` reads them from YAML and from the command line."""

from mpigbdt.config.field_types import Column, NamedObject
from mpigbdt.config.resolved import ObjectiveSettings, ResolvedSettings
from mpigbdt.config.settings import (
    ROLES,
    Config,
    DataSettings,
    ModelSettings,
    ReadSettings,
    RunSettings,
    SettingTrait,
)

__all__ = [
    "ROLES",
    "Column",
    "Config",
    "DataSettings",
    "ModelSettings",
    "NamedObject",
    "ObjectiveSettings",
    "ReadSettings",
    "ResolvedSettings",
    "RunSettings",
    "SettingTrait",
]
