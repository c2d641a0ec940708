"""The per-node daemon, the archive and the command line. Nothing here imports torch."""
