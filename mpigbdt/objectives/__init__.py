"""The objectives: each loss function with its gradients, link function and leaf values."""
