"""Between daemons: each node forwards its steps, merged as far as is exact, to the one that listens."""
