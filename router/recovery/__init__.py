"""Failover: resubmitting a sequence, and quarantining requests that may kill workers."""
