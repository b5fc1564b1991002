"""The KV cache manager, with a manager for each kind of cache: full attention, sliding window, recurrent state."""
