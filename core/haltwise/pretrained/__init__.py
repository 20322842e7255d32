"""Models of other libraries: fetched, mapped onto our core, and checked against the original."""
