"""From generated tokens to the reply, and the grammars that constrain them."""
