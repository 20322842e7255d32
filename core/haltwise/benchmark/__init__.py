"""Does halting save time? Start reading at `rows`."""
