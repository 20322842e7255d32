"""Does halting save time? It lies above training, because it may train a baseline."""
