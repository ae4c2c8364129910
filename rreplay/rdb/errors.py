"""How a fault in an RDB or a DUMP payload is told."""

from rreplay.errors import UserError

_SHOWN_KEY_BYTES = 200


class RdbError(UserError):
    """The data is damaged, is of an unknown type, or cannot be held by the server that it is meant for."""

    def __init__(self, cause: str, key: bytes | None = None, type_name: str | None = None) -> None:
        super().__init__(cause, key, type_name)
        self.cause = cause
        self.key = key
        self.type_name = type_name

    def about(self, key: bytes | None, type_name: str | None) -> "RdbError":
        """The same fault, with whichever of key and type it did not know."""
        return RdbError(self.cause, key if self.key is None else self.key, self.type_name or type_name)

    def __str__(self) -> str:
        subject = []
        if self.key is not None:
            more = "..." if len(self.key) > _SHOWN_KEY_BYTES else ""
            subject.append(f"key {self.key[:_SHOWN_KEY_BYTES]!r}{more}")
        if self.type_name:
            subject.append(f"type {self.type_name}")
        return f"{', '.join(subject)}: {self.cause}" if subject else self.cause


def damaged(what: str) -> RdbError:
    return RdbError(f"damaged RDB data ({what}); take a new copy from the server")
