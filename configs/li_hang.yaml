# Example 8.2 of Li Hang, Statistical Learning Methods: six stumps on ten points.
# They split at 6.5, 3.5, 6.5, 4.5, 6.5 and 2.5, and leave a sum of squared errors of 0.172178.
data:
  train: data/li_hang.csv
  target: y
model:
  objective: squared_error
  rounds: 6
  max_depth: 1
  learning_rate: 1
  l2: 0
  base_score: 0
  row_sample: 1
  feature_sample: 1
output: models/li_hang.json
