"""What the daemon makes of each signal, a file each: the rows of its table."""
