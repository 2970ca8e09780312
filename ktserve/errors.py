"""Errors whose message is meant for the user: one line with the cause and, where known, the fix."""


class KtserveError(Exception):
    """The base of every error that ktserve raises on purpose."""


class StartupError(KtserveError):
    """The model cannot be served with these files, rules or settings on this machine."""


class RequestError(KtserveError):
    """One request cannot be served; `parameter` names the field at fault."""

    def __init__(self, message: str, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.code = code


class EngineError(KtserveError):
    """The engine failed while it ran a valid request, or is not running."""


def one_line(error: BaseException) -> str:
    """Another library's message, fit to be quoted inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:297] + "..."
