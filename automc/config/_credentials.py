import re

# People leave `@`, `/` and `#` unescaped in passwords, where a URL parser would take the rest for a host or a path.
_USER_INFO = re.compile(r"(?<=://)(?:[^/:\s]*:\S*|[^/?#\s]*)@")
_SECRET = re.compile(r"(?i)([?&;][\w.-]*(?:pass|pwd|token|secret|key|sig|auth|credential|odbc_connect)[\w.-]*=)[^&\s]*")


def without_credentials(uri: str) -> str:
    """Drop the user and password, and mask query values that look secret. The URI may stand inside other text."""
    return _SECRET.sub(r"\1***", _USER_INFO.sub("", uri))
