"""The scheduler: which tokens of which sequences each step computes. Plain Python."""
