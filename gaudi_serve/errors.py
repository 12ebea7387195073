"""The errors that users are meant to read: each names its cause, and needs no traceback."""


class StartupError(Exception):
    """The engine cannot start with this model, these settings or this machine."""


class InvalidRequestError(ValueError):
    """A request cannot be served as it was written."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
