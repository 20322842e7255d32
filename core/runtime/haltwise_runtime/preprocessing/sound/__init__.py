"""From a file with sound to its samples, and from those to frames."""
