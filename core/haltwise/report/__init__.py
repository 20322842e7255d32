"""The report that compares where models spend their steps."""
