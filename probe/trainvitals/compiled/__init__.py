"""Observing modules that torch.compile has inlined, where no Python of ours runs."""
