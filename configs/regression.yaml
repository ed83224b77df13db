# Regression of synthetic home prices. All model settings are selected from the data.
data:
  train: data/homes.csv
  target: price
output: models/regression.json
