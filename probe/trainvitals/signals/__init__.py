"""What the probe measures, a file each."""
