class AutomcError(Exception):
    """A failure whose message is written for the user."""


class InputError(AutomcError, ValueError):
    """Something that the user supplied is wrong. The message names the cause in a line or two."""
