"""Who computes what in each step. Plain Python."""
