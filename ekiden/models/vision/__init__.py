"""Vision towers, which only encoders load."""
