"""`exp` and `log` are accurate, and bit-identical on every machine."""

import hashlib

import numpy as np

from mpigbdt.compiled.arithmetic import exp, log
from mpigbdt.compiled.hashing import draw_uniforms


def test_exp_and_log_are_within_two_ulps():
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.uniform(-708, 709, 50_000), rng.normal(size=50_000)])
    np.testing.assert_array_max_ulp(exp(exponents), np.exp(exponents), 2)
    values = np.concatenate([np.exp(exponents), 1 + rng.normal(size=1000) * 1e-9, [5e-324, 1e-310, 1.7e308]])
    np.testing.assert_array_max_ulp(log(values), np.log(values), 2)


def test_exp_and_log_of_special_values():
    assert exp(0.0) == 1 and log(1.0) == 0
    assert 0 < exp(-np.inf) < 1e-307 and 1e307 < exp(np.inf) < np.inf and np.isnan(exp(np.nan))
    np.testing.assert_array_equal(log([0.0, -1.0, np.inf, np.nan]), [-np.inf, np.nan, np.inf, np.nan])


def test_exp_and_log_give_the_same_bits_on_every_machine():
    draws = draw_uniforms(0, np.arange(10_001))
    bits = exp(draws * 100 - 50).tobytes() + log(draws).tobytes()
    assert hashlib.sha256(bits).hexdigest()[:16] == "156a53da26d0de96"
