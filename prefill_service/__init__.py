"""The prefill worker: it computes each prompt's KV cache, and lends it to decode workers."""
