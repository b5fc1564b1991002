"""Computes the cache of prompts, and lends it to decode workers."""
