# Ranking of synthetic search results, with relevance grades 0 to 3 within each query.
data:
  train: data/searches.csv
  target: grade
  group: query
model:
  objective: lambdarank
  metrics: [ndcg@5]
output: models/ranking.json
