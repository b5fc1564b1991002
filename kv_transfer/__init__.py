"""Moves blocks between workers: leases, the hand-off and NIXL."""
