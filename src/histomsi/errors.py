"""Errors that a user can fix. Each message names the cause and the remedy."""


class HistomsiError(Exception):
    """Base of all errors that the command shows as one message, without a traceback."""


class InputError(HistomsiError):
    """An option, table or model file stops the whole run."""


class RegionError(HistomsiError):
    """One slide or folder of tiles can't be used. The rest of the cohort goes on."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}."
