"""For the authors of plugins: a package to start from, and a check of what they wrote."""
