"""KV-cache-aware load balancing: which workers get a sequence."""
