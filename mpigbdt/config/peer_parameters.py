"""Every parameter of LightGBM and XGBoost, with its aliases, its default and our key for the same purpose.

The tables serve `mpigbdt convert`, the hints for unknown keys, and the reference in docs/migrating.md.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

type Handling = Literal["converted", "unsupported", "omitted"]


@dataclass(frozen=True)
class PeerParameter:
    """One parameter of another library.

    A `converted` one determines the config. An `unsupported` one is an error unless it has its default. An
    `omitted` one concerns the library's runtime, or acts only through an unsupported one.
    """

    names: tuple[str, ...]  # The first is the main name, and the others are its aliases.
    handling: Handling
    default: Any = None  # A value is parsed as the type of this default. With None, it is left as it is.
    key: str = ""  # This is our key with the same purpose, if there is one.
    remark: str = ""  # This describes a difference in meaning, for the docs.

    @property
    def name(self) -> str:
        """The main name."""
        return self.names[0]


def _declare_converted(names: str, default: Any, key: str = "", remark: str = "") -> PeerParameter:
    """Return the converted parameter with the space-separated `names`."""
    return PeerParameter(tuple(names.split()), "converted", default, key, remark)


def _declare_unsupported(default_by_names: dict[str, Any]) -> Iterator[PeerParameter]:
    """Yield an unsupported parameter for each entry, whose key holds its space-separated names."""
    for names, default in default_by_names.items():
        yield PeerParameter(tuple(names.split()), "unsupported", default)


def _declare_omitted(text: str, key: str = "") -> Iterator[PeerParameter]:
    """Yield an omitted parameter for each comma-separated group of space-separated names in `text`."""
    for names in text.split(","):
        yield PeerParameter(tuple(names.split()), "omitted", key=key)


LIGHTGBM_PARAMETERS = (
    _declare_converted(
        "objective objective_type app application loss", "regression", "model.objective", "`None` is `auto`"
    ),
    _declare_converted(
        "num_iterations num_iteration n_iter num_tree num_trees num_round num_rounds nrounds num_boost_round "
        "n_estimators max_iter",
        100,
        "model.rounds",
    ),
    _declare_converted("learning_rate shrinkage_rate eta", 0.1, "model.learning_rate"),
    _declare_converted(
        "num_leaves num_leaf max_leaves max_leaf max_leaf_nodes", 31, "model.max_leaves", "`growth: leafwise`"
    ),
    _declare_converted("max_depth", -1, "model.max_depth", "no limit is 0"),
    _declare_converted("max_bin max_bins", 255, "model.max_bins", "`method: hist`"),
    _declare_converted(
        "min_data_in_leaf min_data_per_leaf min_data min_child_samples min_samples_leaf",
        20,
        "model.min_samples_leaf",
        "counted, where LightGBM estimates it from hessians",
    ),
    _declare_converted(
        "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian min_child_weight",
        0.001,
        "model.min_child_weight",
    ),
    _declare_converted("lambda_l1 reg_alpha l1_regularization", 0.0, "model.l1"),
    _declare_converted("lambda_l2 reg_lambda lambda l2_regularization", 0.0, "model.l2"),
    _declare_converted("min_gain_to_split min_split_gain", 0.0, "model.min_gain"),
    _declare_converted(
        "bagging_fraction sub_row subsample bagging", 1.0, "model.row_sample", "1 without `bagging_freq`"
    ),
    _declare_converted("bagging_freq subsample_freq", 0, remark="above 0, every round draws a sample"),
    _declare_converted(
        "boosting boosting_type boost", "gbdt", remark="or `goss`; `dart` and `rf` have no equal"
    ),
    _declare_converted("data_sample_strategy", "bagging", "model.sampling_method", "`goss` is `gradient`"),
    _declare_converted("top_rate", 0.2, "model.row_sample", "with `goss`, added to `other_rate`"),
    _declare_converted("other_rate", 0.1, "model.row_sample"),
    _declare_converted("feature_fraction sub_feature colsample_bytree", 1.0, "model.feature_sample_per_tree"),
    _declare_converted(
        "feature_fraction_bynode sub_feature_bynode colsample_bynode", 1.0, "model.feature_sample"
    ),
    _declare_converted("extra_trees extra_tree", False, "model.random_thresholds"),
    _declare_converted("seed random_seed random_state", 0, "model.seed", "the samples differ"),
    _declare_converted("boost_from_average", True, "model.base_score", "false is 0"),
    _declare_converted("alpha", 0.9, "model.alpha", "for `quantile`"),
    _declare_converted("tweedie_variance_power", 1.5, "model.tweedie_power", "1 is `poisson`"),
    _declare_converted("poisson_max_delta_step", 0.7, remark="[rescales](#hessian-scales) `poisson`"),
    _declare_converted(
        "is_unbalance unbalance unbalanced_sets", False, "model.class_weight", "`balanced`, whose mean is 1"
    ),
    _declare_converted("scale_pos_weight", 1.0, "model.class_weight", "the factor of the label 1"),
    _declare_converted("class_weight", None, "model.class_weight"),
    _declare_converted("monotone_constraints mc monotone_constraint monotonic_cst", None, "model.monotone"),
    _declare_converted(
        "interaction_constraints", None, "model.interactions", "unlisted features are used, without others"
    ),
    _declare_converted("metric metrics metric_types", None, "model.metrics"),
    _declare_converted("eval_at ndcg_eval_at ndcg_at map_eval_at map_at", None, "model.metrics", "`ndcg@K`"),
    _declare_converted(
        "early_stopping_round early_stopping_rounds early_stopping n_iter_no_change",
        0,
        "model.early_stopping_rounds",
    ),
    _declare_converted("first_metric_only", False, remark="always true here"),
    _declare_converted("input_model model_input model_in", "", "model.init_model"),
    _declare_converted("data train train_data train_data_file data_filename", "", "data.train"),
    _declare_converted(
        "valid test valid_data valid_data_file test_data test_data_file valid_filenames",
        None,
        "data.valid",
        "several files form one table",
    ),
    _declare_converted("header has_header", False, "data.header"),
    _declare_converted("label_column label", "0", "data.target"),
    _declare_converted("weight_column weight", "", "data.weight"),
    _declare_converted("group_column group group_id query_column query query_id", "", "data.group"),
    _declare_converted("ignore_column ignore_feature blacklist", None, "data.ignore"),
    _declare_converted(
        "categorical_feature cat_feature categorical_column cat_column categorical_features",
        None,
        "data.categorical",
    ),
    _declare_converted("output_model model_output model_out", "", "output", "with the suffix `.json`"),
    *_declare_unsupported(
        {
            "task task_type": "train",
            "config config_file": "",
            "linear_tree linear_trees": False,
            "pos_bagging_fraction pos_sub_row pos_subsample pos_bagging": 1.0,
            "neg_bagging_fraction neg_sub_row neg_subsample neg_bagging": 1.0,
            "bagging_by_query": False,
            "early_stopping_min_delta": 0.0,
            "max_delta_step max_tree_output max_leaf_output": 0.0,
            "path_smooth": 0.0,
            "min_data_per_group": 100,
            "max_cat_threshold": 32,
            "cat_l2": 10.0,
            "cat_smooth": 10.0,
            "max_cat_to_onehot": 4,
            "monotone_constraints_method monotone_constraining_method mc_method": "basic",
            "monotone_penalty monotone_splits_penalty ms_penalty mc_penalty": 0.0,
            "feature_contri feature_contrib fc fp feature_penalty": None,
            "forcedsplits_filename fs forced_splits_filename forced_splits_file forced_splits": "",
            "cegb_penalty_split": 0.0,
            "cegb_penalty_feature_lazy": None,
            "cegb_penalty_feature_coupled": None,
            "use_quantized_grad": False,
            "max_bin_by_feature": None,
            "min_data_in_bin": 3,
            "bin_construct_sample_cnt subsample_for_bin": 200_000,
            "forcedbins_filename": "",
            "use_missing": True,
            "zero_as_missing": False,
            "pre_partition is_pre_partition": False,
            "parser_config_file": "",
            "sigmoid": 1.0,
            "reg_sqrt": False,
            "lambdarank_truncation_level": 30,
            "lambdarank_norm": True,
            "label_gain": None,
            "lambdarank_position_bias_regularization": 0.0,
            "multi_error_top_k": 1,
        }
    ),
    *_declare_omitted("num_threads num_thread nthread nthreads n_jobs", "run.threads"),
    *_declare_omitted("tree_learner tree tree_type tree_learner_type", "run.parallel"),
    *_declare_omitted("snapshot_freq save_period", "run.checkpoint_every"),
    *_declare_omitted(
        "bagging_seed bagging_fraction_seed, feature_fraction_seed, extra_seed, data_random_seed data_seed, "
        "objective_seed",
        "model.seed",
    ),
    *_declare_omitted(
        "num_class num_classes, drop_rate rate_drop, max_drop, skip_drop, xgboost_dart_mode, uniform_drop, "
        "drop_seed, linear_lambda, refit_decay_rate, cegb_tradeoff, fair_c, "
        "num_grad_quant_bins, quant_train_renew_leaf, stochastic_rounding, auc_mu_weights, top_k topk, "
        "device_type device, deterministic, force_col_wise, force_row_wise, verbosity verbose, silent, "
        "histogram_pool_size hist_pool_size, saved_feature_importance_type, importance_type, "
        "is_enable_sparse is_sparse enable_sparse sparse, enable_bundle is_enable_bundle bundle, "
        "feature_pre_filter, two_round two_round_loading use_two_round_loading, precise_float_parser, "
        "save_binary is_save_binary is_save_binary_file, metric_freq output_freq, "
        "is_provide_training_metric training_metric is_training_metric train_metric, "
        "start_iteration_predict, num_iteration_predict, predict_disable_shape_check, "
        "predict_raw_score is_predict_raw_score predict_rawscore raw_score, "
        "predict_leaf_index is_predict_leaf_index leaf_index, predict_contrib is_predict_contrib contrib, "
        "pred_early_stop, pred_early_stop_freq, pred_early_stop_margin, "
        "output_result predict_result prediction_result predict_name prediction_name pred_name name_pred, "
        "convert_model_language, convert_model convert_model_file, num_machines num_machine, "
        "local_listen_port local_port port, time_out, machines workers nodes, "
        "machine_list_filename machine_list_file machine_list mlist, "
        "gpu_platform_id, gpu_device_id, gpu_device_id_list, gpu_use_dp, num_gpu"
    ),
)

XGBOOST_PARAMETERS = (
    _declare_converted("objective", "reg:squarederror", "model.objective"),
    _declare_converted(
        "n_estimators num_boost_round num_round nrounds",
        100,
        "model.rounds",
        "`xgboost.train` defaults to 10",
    ),
    _declare_converted("learning_rate eta", 0.3, "model.learning_rate"),
    _declare_converted("max_depth", 6, "model.max_depth"),
    _declare_converted("max_leaves", 0, "model.max_leaves"),
    _declare_converted("grow_policy", "depthwise", "model.growth"),
    _declare_converted("tree_method", "auto", "model.method", "`hist`, unless it is `exact`"),
    _declare_converted("max_bin", 256, "model.max_bins"),
    _declare_converted("min_child_weight", 1.0, "model.min_child_weight"),
    _declare_converted("reg_alpha alpha", 0.0, "model.l1"),
    _declare_converted("reg_lambda lambda", 1.0, "model.l2"),
    _declare_converted("gamma min_split_loss", 0.0, "model.min_gain"),
    _declare_converted("subsample", 1.0, "model.row_sample"),
    _declare_converted(
        "sampling_method", "uniform", "model.sampling_method", "`gradient_based` is `gradient`"
    ),
    _declare_converted("colsample_bytree", 1.0, "model.feature_sample_per_tree"),
    _declare_converted("colsample_bynode", 1.0, "model.feature_sample"),
    _declare_converted("colsample_bylevel", 1.0, "model.feature_sample", "a factor of it, drawn per node"),
    _declare_converted("seed random_state", 0, "model.seed", "the samples differ"),
    _declare_converted("base_score", None, "model.base_score", "converted to a raw score"),
    _declare_converted("boost_from_average", True, "model.base_score", "false is a `base_score` of 0.5"),
    _declare_converted("quantile_alpha", None, "model.alpha"),
    _declare_converted("tweedie_variance_power", 1.5, "model.tweedie_power", "1 is `poisson`"),
    _declare_converted("num_class", 0, remark="[rescales](#hessian-scales) `softmax`"),
    _declare_converted("multi_strategy", "one_output_per_tree", "model.multi_output"),
    _declare_converted("scale_pos_weight", 1.0, "model.class_weight", "the factor of the label 1"),
    _declare_converted("monotone_constraints", None, "model.monotone"),
    _declare_converted("interaction_constraints", None, "model.interactions"),
    _declare_converted("eval_metric", None, "model.metrics", "the last comes first"),
    _declare_converted("early_stopping_rounds", 0, "model.early_stopping_rounds"),
    _declare_converted("missing", "nan", "data.missing", "not 0, since it also applies to the target"),
    _declare_converted("feature_types", None, "data.categorical"),
    *_declare_unsupported(
        {
            "booster": "gbtree",
            "num_parallel_tree": 1,
            "process_type": "default",
            "updater updater_seq": "grow_quantile_histmaker",
            "rate_drop": 0.0,
            "one_drop": False,
            "feature_weights": None,
            "max_delta_step": 0.0,
            "max_cat_threshold": 64,
            "max_cat_to_onehot": 2**32 - 1,
            "multi_projection_ratio": 1.0,
            "lambdarank_pair_method": "topk",
            "lambdarank_num_pair_per_sample": 2**32 - 1,
            "lambdarank_normalization": True,
            "lambdarank_score_normalization": True,
            "lambdarank_unbiased": False,
            "ndcg_exp_gain": True,
            "callbacks": None,
        }
    ),
    *_declare_omitted("nthread n_jobs", "run.threads"),
    *_declare_omitted("enable_categorical", "data.categorical"),
    *_declare_omitted(
        "skip_drop, sample_type, normalize_type, refresh_leaf, feature_selector, top_k, tolerance, "
        "max_row_perbatch, huber_slope, expectile_alpha, aft_loss_distribution, aft_loss_distribution_scale, "
        "lambdarank_bias_norm, num_target, num_feature, device, gpu_id, predictor, fail_on_invalid_gpu_id, "
        "use_rmm, use_cuda_async_pool, verbosity, silent, validate_parameters, disable_default_eval_metric, "
        "seed_per_iteration, rng_state, sparse_threshold, max_cached_hist_node, debug_synchronize, "
        "extmem_single_page, importance_type, use_label_encoder"
    ),
)
