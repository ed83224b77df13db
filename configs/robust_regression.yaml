# Robust regression of the synthetic home prices, with a few outliers that are 100 times too high.
data:
  train: data/homes_with_typos.csv
  target: price
model:
  objective: huber
  metrics: [mae]
  monotone: {area: 1}
output: models/robust_regression.json
