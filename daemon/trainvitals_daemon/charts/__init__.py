"""What each figure shows, apart from how it is drawn: as a PNG file or on the page."""
