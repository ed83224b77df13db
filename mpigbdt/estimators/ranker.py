"""The estimator for ranking objectives."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from mpigbdt.boosting.user_callbacks import UserCallback
from mpigbdt.compiled.types import Array
from mpigbdt.estimators.base import BoostingEstimator, build_role_columns


class Ranker(BoostingEstimator):
    """Gradient-boosted trees that order the rows of each query. It has the parameters of `Regressor`."""

    _tasks = ("ranking",)

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        callbacks: Sequence[UserCallback] = (),
        *,
        group: Any,
        offset: Any = None,
    ) -> Self:
        """Train on `X` and the relevance `y`, and return this estimator. This is collective over `comm`.

        `group` [rows] is each row's query. `eval_set` is (X, y, group), then its offset if there is one,
        and optionally its sample_weight.
        """
        role_columns = {"target": y, "group": group} | build_role_columns(y, sample_weight, offset=offset)
        return self._fit_model((X, role_columns), eval_set, callbacks)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Return a score [rows] for `X`, which is greater for a more relevant row."""
        return self._predict_outputs(X, offset=offset)

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Iterate over the results of `predict` after each round."""
        return self._iter_staged_outputs(X, offset=offset)
