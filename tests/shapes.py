"""The type checker that enforces the core's annotated shapes during tests."""

from beartype import BeartypeConf, beartype

check = beartype(conf=BeartypeConf(is_pep484_tower=True))  # As for mypy, an int will do for a float.
