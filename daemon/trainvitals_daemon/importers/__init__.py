"""Other trainers' logs, read as if they were runs. Each format is one module, listed in `registry`."""
