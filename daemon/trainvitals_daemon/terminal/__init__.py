"""What is shown in a terminal: an analysis, progress, and the live view."""
