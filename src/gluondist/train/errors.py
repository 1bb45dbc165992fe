"""The library's one exception."""


class TrainingError(Exception):
    """Training cannot start or go on. The message says why, and what to do."""
