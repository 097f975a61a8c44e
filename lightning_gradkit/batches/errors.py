"""The error for a batch that can't be counted or cut."""


class UnknownLayoutError(ValueError):
    """The batch does not show where one sample ends and the next begins."""


class TimeMajorError(UnknownLayoutError):
    """The batch has its samples along dimension 1."""
