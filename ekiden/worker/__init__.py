"""What the prefill, decode and encoder services share."""
