"""The report: one HTML page, saved as a file or served live."""
