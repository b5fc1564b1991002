"""Tensor parallelism (TP): the collectives between a worker's ranks, and how the leader directs its followers."""
