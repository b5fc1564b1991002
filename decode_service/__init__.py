"""The decode worker: it receives each prompt's KV cache from prefill, and generates tokens."""
