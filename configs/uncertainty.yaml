# A mean and a standard deviation for each of the synthetic home prices, calibrated on held-out rows.
data:
  train: data/homes.csv
  target: price
model:
  objective: normal
output: models/uncertainty.json
