"""What the probe and the daemon share. Nothing here imports torch."""
