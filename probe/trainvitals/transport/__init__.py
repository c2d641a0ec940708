"""Getting frames from a rank to its daemon without ever waiting."""
