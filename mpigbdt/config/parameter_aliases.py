"""The parameter names of other libraries, and the config key for each, for the hints about unknown keys.

A name maps to the key with the same purpose. Its values may differ in scale or format. The names of LightGBM
and XGBoost come from `peer_parameters`. Those listed here are of CatBoost, scikit-learn and `fit` methods.
"""

from mpigbdt.config.peer_parameters import LIGHTGBM_PARAMETERS, XGBOOST_PARAMETERS
from mpigbdt.config.settings import KEYS, SECTIONS

_ALIASES_BY_KEY = {
    "data.valid": "eval_set valid_sets",
    "data.valid_fraction": "validation_fraction eval_fraction",
    "data.weight": "sample_weight",
    "data.offset": "base_margin init_score baseline",
    "data.group": "qid",
    "data.ignore": "ignored_features",
    "data.categorical": "cat_features",
    "data.delimiter": "sep separator",
    "model.objective": "loss_function",
    "model.alpha": "quantile",
    "model.tweedie_power": "variance_power",
    "model.rounds": "iterations trees",
    "model.learning_rate": "lr shrinkage",
    "model.max_depth": "depth",
    "model.max_bins": "border_count",
    "model.l2": "l2_leaf_reg",
    "model.min_gain": "min_impurity_decrease",
    "model.feature_sample": "max_features rsm",
    "model.class_weight": "class_weights auto_class_weights",
    "model.init_model": "xgb_model warm_start",
    "model.interactions": "interaction_cst",
    "model.metrics": "custom_metric custom_loss scoring",
    "model.early_stopping_rounds": "od_wait",
    "run.parallel": "data_partition",
    "run.threads": "thread_count",
    "run.checkpoint": "snapshot_file save_snapshot",
    "run.checkpoint_every": "snapshot_interval",
}

_UNSUPPORTED_NAMES_BY_TOPIC = {
    "boosting": "langevin diffusion_temperature posterior_sampling model_shrink_rate model_shrink_mode "
    "approx_on_full_history fold_len_multiplier fold_permutation_block has_time",
    "sampling": "bootstrap_type bagging_temperature mvs_reg sampling_unit sampling_frequency",
    "regularization": "min_samples_split min_weight_fraction_leaf ccp_alpha criterion score_function "
    "random_strength random_score_type model_size_reg leaf_estimation_iterations leaf_estimation_method "
    "leaf_estimation_backtracking penalties_coefficient first_feature_use_penalties",
    "binning": "input_borders output_borders feature_border_type per_float_feature_quantization nan_mode",
    "categories": "one_hot_max_size max_ctr_complexity simple_ctr combinations_ctr per_feature_ctr "
    "ctr_leaf_count_limit counter_calc_method text_features embedding_features",
    "losses": "classes_count class_names target_border",
    "stopping": "tol od_type od_pval use_best_model best_model_min_trees metric_period",
    "runtime": "devices used_ram_limit logging_level allow_writing_files train_dir",
}

_LOCAL_NAMES = {key.rpartition(".")[2] for key in [*KEYS, *SECTIONS]}
_PEER_PARAMETERS = (*LIGHTGBM_PARAMETERS, *XGBOOST_PARAMETERS)
_PEER_NAMES = {name for parameter in _PEER_PARAMETERS for name in parameter.names} - _LOCAL_NAMES

KEY_BY_ALIAS = {alias: key for key, aliases in _ALIASES_BY_KEY.items() for alias in aliases.split()} | {
    name: parameter.key
    for parameter in _PEER_PARAMETERS
    for name in parameter.names
    if parameter.key and name in _PEER_NAMES
}
UNSUPPORTED_PARAMETERS = frozenset(" ".join(_UNSUPPORTED_NAMES_BY_TOPIC.values()).split()) | (
    _PEER_NAMES - KEY_BY_ALIAS.keys()
)
