"""Finding the trained models, their plain names, and their blocks."""
