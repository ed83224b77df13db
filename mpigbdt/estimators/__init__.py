"""The scikit-learn interface. An estimator builds a config and its tables, and trains like any other job."""

from mpigbdt.estimators.classifier import Classifier
from mpigbdt.estimators.errors import BadArgument
from mpigbdt.estimators.ranker import Ranker
from mpigbdt.estimators.regressor import Regressor

__all__ = ["BadArgument", "Classifier", "Ranker", "Regressor"]
