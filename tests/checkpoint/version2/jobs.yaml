# The jobs that generate.py ran. `config` is a config whose data.train is relative to this directory.
# `checkpoints` lists the stages in which a checkpoint was saved, as JOB.STAGE.checkpoint.json.
fixed:
  config:
    data: {train: table.csv, target: amount, ignore: [score, count, grade, flag, duration, event]}
    model: {rounds: 8, max_depth: 3}
  checkpoints: [fixed_rounds]
leafwise:
  config:
    data: {train: table.csv, target: flag, ignore: [amount, score, count, grade, duration, event]}
    model: {rounds: 6, growth: leafwise, max_leaves: 255, method: hist}
  checkpoints: [fixed_rounds]
shared_trees:
  config:
    data: {train: table.csv, target: grade, ignore: [amount, score, count, flag, duration, event]}
    model: {rounds: 6, max_depth: 3, multi_output: shared}
  checkpoints: [fixed_rounds]
derived_features:
  config:
    data: {train: table.csv, target: score, ignore: [amount, count, grade, flag, duration, event]}
    model: {rounds: 8, max_depth: 4, derive: [calendar, categories, pairs]}
  checkpoints: [fixed_rounds]
several_targets:
  config:
    data: {train: table.csv, target: [score, amount], ignore: [count, grade, flag, duration, event]}
    model: {rounds: 6, max_depth: 3}
  checkpoints: [fixed_rounds]
quantiles:
  config:
    data: {train: table.csv, target: amount, ignore: [score, count, grade, flag, duration, event]}
    model: {objective: quantile, alpha: [0.1, 0.5, 0.9], max_depth: 2, learning_rate: 0.5, derive: none}
  checkpoints: [search, refit]
cox:
  config:
    data: {train: table.csv, target: duration, event: event, ignore: [amount, score, count, grade, flag]}
    model: {rounds: 6, max_depth: 3}
  checkpoints: [fixed_rounds]
aft:
  config:
    data: {train: table.csv, target: duration, event: event, ignore: [amount, score, count, grade, flag]}
    model: {objective: aft, rounds: 6, max_depth: 3}
  checkpoints: [fixed_rounds]
exposure:
  config:
    data: {train: table.csv, target: count, exposure: duration, ignore: [amount, score, grade, flag, event]}
    model: {rounds: 6, max_depth: 3}
  checkpoints: [fixed_rounds]
wide_table:
  config:
    data: {train: wide.svm, target: 0}
    model: {rounds: 6, max_depth: 3}
  checkpoints: [fixed_rounds]
unused_alpha: # The release recorded an `alpha` that its objective did not use.
  config:
    data: {train: table.csv, target: flag, ignore: [amount, score, count, grade, duration, event]}
    model: {rounds: 4, max_depth: 3, alpha: 0.5}
  checkpoints: []
automatic_rounds:
  config:
    data: {train: table.csv, target: amount, ignore: [score, count, grade, flag, duration, event]}
    model: {learning_rate: 0.3}
  checkpoints: [trials, search, refit]
cv_fixed:
  command: cv
  arguments: {folds: 3}
  config:
    data: {train: table.csv, target: amount, ignore: [score, count, grade, flag, duration, event]}
    model: {rounds: 8, max_depth: 3}
  checkpoints: [fixed_rounds]
cv_automatic:
  command: cv
  arguments: {folds: 2}
  config:
    data: {train: table.csv, target: amount, ignore: [score, count, grade, flag, duration, event]}
    model: {learning_rate: 0.3, derive: none}
  checkpoints: [trials, search, refit]
tuned_mix:
  command: tune
  arguments: {trials: 4}
  config:
    data: {train: table.csv, target: amount, ignore: [score, count, grade, flag, duration, event]}
    model: {learning_rate: 0.3, derive: none}
  checkpoints: [trials, first_fold, other_folds, final_fits]
