"""What a run's tables say about it: the figures of `analyze`, and the verdict."""
