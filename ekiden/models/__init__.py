"""Forward passes and their weights."""
