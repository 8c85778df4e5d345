class AutomcError(Exception):
    """A failure whose message is written for the user."""


class InputError(AutomcError, ValueError):
    """Something that the user supplied is wrong. The message names the cause in a line or two."""


def first_line(error: BaseException) -> str:
    """Of another library's error, or of the user's own code's, with its kind."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]
