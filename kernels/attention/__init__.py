"""Paged attention over the KV cache: GQA, MLA and DSA, and the RoPE that writes the cache."""
