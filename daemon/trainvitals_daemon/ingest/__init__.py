"""Taking frames from ranks, and seeing each through merge, detectors, metrics and archive."""
