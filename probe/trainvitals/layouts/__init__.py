"""Which part of each parameter a rank holds. One file per way of spreading a model."""
