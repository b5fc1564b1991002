"""Drafters for speculative decoding. Whatever one proposes, the answer stays the same."""
