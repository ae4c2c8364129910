"""The one error that users are meant to read."""


class UserError(Exception):
    """Something that the operator can fix. The message is one line with the cause and the fix."""
