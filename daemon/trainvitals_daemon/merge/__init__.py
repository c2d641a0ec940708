"""Lining ranks up by step, and merging their summaries exactly."""
