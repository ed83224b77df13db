# Poisson regression of claim counts on synthetic policies, with the policy years as exposure.
data:
  train: data/policies.csv
  target: claims
  exposure: years
model:
  objective: poisson
output: models/counts.json
