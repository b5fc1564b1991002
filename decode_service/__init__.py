"""Takes over prompts' cache, and generates tokens."""
