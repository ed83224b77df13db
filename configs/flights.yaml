# Regression of the arrival delay, in minutes, of flights that have just left New York.
# scripts/quickstart writes the two data files.
data:
  train: ../quickstart/flights-train.csv
  valid: ../quickstart/flights-test.csv
  target: arr_delay
  ignore: [arr_time, air_time]  # These are known only after landing.
model:
  objective: squared_error
  rounds: 300
  learning_rate: 0.1
  max_depth: 8
  metrics: [rmse, mae]
output: ../quickstart/flights.json
