"""The one error that reading data raises."""


class DataError(Exception):
    """The data cannot be had or read. The message is written for the user."""


def reason(error: BaseException) -> str:
    """What went wrong, without Python's "[Errno 2]" and the repeated file name."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
