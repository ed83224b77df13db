# Binary classification of churn among synthetic subscribers.
data:
  train: data/subscribers.csv
  target: left
  positive: yes
  valid_fraction: 0.25
model:
  metrics: [logloss, auc]
output: models/binary.json
