"""The ranks of one worker: their collectives, and how the first directs the others."""
