"""The one error that users are meant to read."""


class UserError(Exception):
    """Something that the operator can fix. The message is one line with the cause and the fix."""


def find_user_error(error: BaseException) -> UserError | None:
    """The error itself, or the first one inside the groups that task groups wrap it in."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(find_user_error, error.exceptions)), None)
    return error if isinstance(error, UserError) else None
