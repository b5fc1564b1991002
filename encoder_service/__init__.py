"""Turns images into embeddings, and lends them to prefill workers."""
