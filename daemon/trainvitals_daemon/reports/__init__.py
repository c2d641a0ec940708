"""What is made from an archive: exports and figures."""
