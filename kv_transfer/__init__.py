"""Moves KV cache blocks and embeddings between workers: leases, the KV hand-off and NIXL."""
