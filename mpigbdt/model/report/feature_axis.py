"""The horizontal axis of a numeric or date feature, which spans all of its values."""

from typing import Any

import numpy as np
from matplotlib.dates import SEC_PER_DAY, AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import NullLocator

from mpigbdt.compiled.types import Array
from mpigbdt.dataset.schema import Feature

_MAX_LINEAR_RATIO = 20  # The axis is logarithmic if the largest magnitude exceeds the median by this factor.
_LINEAR_QUANTILE = 0.05  # A logarithmic axis is linear around zero, up to this quantile of the magnitudes.


class FeatureAxis:
    """A linear axis, or for a heavy tail an asinh axis, which is logarithmic except near zero."""

    def __init__(self, feature: Feature, values: Array) -> None:
        """Choose the scale for the feature's `values` [rows]."""
        self._is_date = feature.kind == "datetime"
        self._linear_width = 0.0
        magnitudes = abs(values[np.isfinite(values) & (values != 0)])
        if magnitudes.size and magnitudes.max() / _MAX_LINEAR_RATIO > np.median(magnitudes):
            self._linear_width = 0.0 if self._is_date else float(np.quantile(magnitudes, _LINEAR_QUANTILE))

    def divide_range(self, low: float, high: float, interval_count: int) -> Array:
        """Return `interval_count` + 1 values from `low` to `high` that are equally spaced on the axis."""
        if not (width := self._linear_width):
            return np.linspace(low, high, interval_count + 1)
        return width * np.sinh(
            np.linspace(np.arcsinh(low / width), np.arcsinh(high / width), interval_count + 1)
        )

    @property
    def is_linear(self) -> bool:
        """Whether equal distances on the axis are equal differences of the values."""
        return not self._linear_width

    def to_coordinates(self, values: Array) -> Array:
        """Convert the feature's `values` to matplotlib's units."""
        return values / SEC_PER_DAY if self._is_date else values

    def configure_axes(self, axes: Any) -> None:
        """Set the scale and the ticks of the x axis of `axes`."""
        if self._is_date:
            date_locator = AutoDateLocator(minticks=3, maxticks=8)
            axes.xaxis.set_major_locator(date_locator)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(date_locator))
        elif self.is_linear:
            axes.locator_params("x", nbins=6)
        else:
            axes.set_xscale("asinh", linear_width=self._linear_width)
            axes.xaxis.get_major_locator().set_params(numticks=6)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(NullLocator())
