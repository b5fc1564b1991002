"""Batch-invariant GEMMs: dense, quantised, grouped and batched."""
