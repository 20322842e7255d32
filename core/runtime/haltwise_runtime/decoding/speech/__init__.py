"""CTC's units, the search through them, and the words that come of it."""
