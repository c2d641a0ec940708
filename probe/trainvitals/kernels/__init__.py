"""Reducing tensors to summary records, and getting results to the host without a sync."""
