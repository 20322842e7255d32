"""How a check says that it failed, or could not be made."""


class Fault(Exception):
    """The message says what is wrong, and what to change."""


class Skip(Exception):
    """The message says why, and what would let the check run."""


def demand(is_met: object, message: str) -> None:
    if not is_met:
        raise Fault(message)
