"""The router's side of `ekiden verify`: the same requests by every path, with their bits compared."""
