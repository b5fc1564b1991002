"""Turns JSON schemas into grammars: `rewriter.py` narrows one to shapes, and `json_grammar.py` writes those."""
