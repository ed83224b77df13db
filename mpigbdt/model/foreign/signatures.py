"""Recognize the format of a model file by its first bytes."""

import re

_SAVE_HINT = (
    'load it in the library that wrote it, and call save_model("model.txt") on a LightGBM Booster '
    '(booster_ of an estimator), or save_model("model.json") in XGBoost'
)
_LIGHTGBM_SIGNATURE = re.compile(rb"\s*tree[ \t]*\r?\n")
_XGBOOST_SIGNATURE = re.compile(rb'\s*\{\s*"(learner|version)"')
_UNSUPPORTED_SIGNATURES = {
    rb"\x80[\x02-\x05]": "a pickle, which is never opened because it can run code",
    rb"\{[LlIiU][\x00-\x1f]": "in XGBoost's binary format UBJSON",
    rb"binf": "in XGBoost's old binary format",
    rb'\s*\{\s*"name":\s*"tree"': "the output of LightGBM's dump_model",
    rb'booster\[0\]|\s*\[\s*\{\s*"nodeid"': "the output of XGBoost's dump_model",
}


def is_lightgbm_model(content: bytes) -> bool:
    """Return whether `content` begins as a LightGBM text model does."""
    return bool(_LIGHTGBM_SIGNATURE.match(content))


def is_xgboost_model(content: bytes) -> bool:
    """Return whether `content` begins as an XGBoost JSON model does."""
    return bool(_XGBOOST_SIGNATURE.match(content))


def describe_unsupported_format(first_bytes: bytes) -> str:
    """Return why a file that begins with `first_bytes` cannot be loaded as a model, or "" if it may be."""
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, first_bytes):
            return f"is {description}: {_SAVE_HINT}"
    if first_bytes.lstrip().startswith(b"{") or is_lightgbm_model(first_bytes):
        return ""
    return (
        "is not a model: expected the JSON file that `mpigbdt train` writes, "
        "or what save_model writes in LightGBM (text) or XGBoost (JSON)"
    )
