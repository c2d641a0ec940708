"""Whether two runs agree, and whether one agrees with itself."""
