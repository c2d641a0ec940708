"""Where merged steps go besides the archive."""
