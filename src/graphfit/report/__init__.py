"""What a search found, for the terminal and as a page."""
