"""The workers that a router can reach, and its links to them."""
