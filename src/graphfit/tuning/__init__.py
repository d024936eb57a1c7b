"""`tune`: the search for the fastest plan within an error budget."""
