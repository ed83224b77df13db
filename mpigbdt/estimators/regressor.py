"""The estimator for regression and survival objectives."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_consistent_length

from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.compiled.types import Array
from mpigbdt.estimators.base import BoostingEstimator, build_role_columns
from mpigbdt.estimators.errors import BadArgument, reraise_as_bad_argument
from mpigbdt.io.estimator_arguments import convert_numbers
from mpigbdt.messages import emit_warning
from mpigbdt.metrics.scores import compute_regression_score
from mpigbdt.objectives.normal import split_means_and_stddevs


class Regressor(RegressorMixin, BoostingEstimator):
    """Gradient-boosted trees for regression and survival analysis.

    The parameters are the keys of the config's `model` section, and `categorical`, `numeric`,
    `valid_fraction`, `threads` and `comm`. After `fit`, `model_` is the `Model`.
    """

    _tasks = ("regression", "survival")
    __metadata_request__fit: ClassVar = {"event": True, "exposure": True}
    __metadata_request__predict: ClassVar = {"exposure": True}
    __metadata_request__score: ClassVar = {"event": True, "offset": True, "exposure": True}
    # Without this attribute, scikit-learn's check_estimator treats `alpha` as a linear model's penalty and
    # sets it, which is an error with squared_error.
    alphas: ClassVar = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: Sequence[UserCallback] = (),
        *,
        event: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Train on `X` [rows, features] and `y`, and return this estimator. This is collective over `comm`.

        With `event`, which is 0 for a censored row and otherwise 1, `y` is a time. `offset` is added to the
        raw score, and `exposure` multiplies the prediction. `eval_set` is (X, y), then those of its event,
        offset and exposure that training has, and optionally its sample_weight.
        """
        role_columns = build_role_columns(y, sample_weight, event=event, offset=offset, exposure=exposure)
        return self._fit_model((X, role_columns), eval_set, callbacks)

    def predict(self, X: Any, return_std: bool = False, *, offset: Any = None, exposure: Any = None) -> Any:
        """Return the predictions for `X`, as [rows] or [rows, outputs].

        For `objective="normal"` they are the means, and with `return_std` the result is a pair of them and
        of the standard deviations, in the same shape.
        """
        return self._select_outputs(self._predict_outputs(X, offset=offset, exposure=exposure), return_std)

    def staged_predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Iterator[Array]:
        """Iterate over the results of `predict` after each round."""
        return map(self._select_outputs, self._iter_staged_outputs(X, offset=offset, exposure=exposure))

    def _select_outputs(self, predictions: Array, return_std: bool = False) -> Any:
        """Convert the model's `predictions` to the result of `predict`."""
        objective = self.model_.objective
        if not objective.has_stddev:
            if return_std:
                raise BadArgument(f"return_std=True needs objective='normal', not {objective.name!r}")
            return predictions
        means, stddevs = split_means_and_stddevs(predictions)
        return (means, stddevs) if return_std else means

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        event: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """Return the concordance for survival, D² of the pinball loss for quantiles, and otherwise R²."""
        predictions = self.predict(X, offset=offset, exposure=exposure)
        schema = self.model_.schema
        if event is None and "event" in schema.roles:
            emit_warning(
                "score got no `event`, so it treats every time as uncensored. For searches and "
                "cross-validation to pass it, call sklearn.set_config(enable_metadata_routing=True)."
            )
        with reraise_as_bad_argument(ValueError):
            targets = self._convert_targets(y)
            if targets.dtype.kind in "mM":  # Training reads durations and dates as seconds.
                targets = (targets - np.zeros(1, targets.dtype)) / np.timedelta64(1, "s")
            targets = np.ma.filled(targets.astype(float), np.nan)
            check_consistent_length(predictions, targets, sample_weight, event)
            if targets.shape[1] != len(schema.targets):
                raise ValueError(f"y has {targets.shape[1]} columns, but fit had {len(schema.targets)}")
            weights = convert_numbers(sample_weight, "sample_weight")
            events = convert_numbers(event, "event")
            if events is not None and (invalid_events := events[~np.isin(events, (0, 1))]).size:
                raise ValueError(f"event must be 1, or 0 for a censored time, but has {invalid_events[0]}")
            predictions = predictions.reshape(len(targets), -1)
            return compute_regression_score(self.model_.objective, targets, predictions, weights, events)
