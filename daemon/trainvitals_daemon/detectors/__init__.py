"""Detectors, a file each. They see only merged steps, so they run live and on a replay alike."""
