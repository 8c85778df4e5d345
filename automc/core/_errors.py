"""The errors whose messages are written for the user."""


class AutomcError(Exception):
    """A failure whose message is written for the user."""


class InputError(AutomcError, ValueError):
    """Something that the user supplied is wrong. The message names the cause in a line or two."""


def first_line(error: BaseException) -> str:
    """The type and the first line of an error from another library, or from the user's own code."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]
