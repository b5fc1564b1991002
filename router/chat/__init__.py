"""Conversations: into a model's prompt, and its answer into reasoning, text and tool calls."""
