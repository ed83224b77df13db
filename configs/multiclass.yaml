# Classification of synthetic fruit into three classes. Text labels select the softmax objective.
data:
  train: data/fruit.csv
  target: fruit
model:
  metrics: [logloss, accuracy]
output: models/multiclass.json
