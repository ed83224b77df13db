data: {train: rows.csv, target: price}
model: {rounds: 4, max_depth: 2, learning_rate: 0.5, row_sample: 1, feature_sample: 1}
output: model.json
