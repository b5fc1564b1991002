"""The paged KV cache: its layout, its memory budget, its block pool and its storage."""
