"""Redis's globs as regular expressions. fnmatch reads `[!a]`, `[z-a]`, an open `[` and escapes otherwise."""

import re
from collections.abc import Callable, Collection

_MEMBER = rb"\\(.)|([^\]])-(.)|([^\]])"
_TOKEN = re.compile(rb"\[(?P<negated>\^?)(?P<members>(?:%s)*)\]?|\\?." % _MEMBER, re.DOTALL)


def _one_byte(token: re.Match[bytes]) -> bytes:
    if token["members"] is None:
        return b"." if token[0] == b"?" else re.escape(token[0][-1:])
    ranges = b""
    for member in re.findall(_MEMBER, token["members"], re.DOTALL):
        ends = b"".join(member)
        ranges += rb"\x%02x-\x%02x" % (min(ends), max(ends))
    if not ranges:
        return b"." if token["negated"] else b"(?!)"
    return b"[%s%s]" % (token["negated"], ranges)


def _translate(glob: str) -> bytes:
    between_stars = [b""]
    for token in _TOKEN.finditer(glob.encode(errors="surrogateescape")):
        if token[0] == b"*":
            between_stars.append(b"")
        else:
            between_stars[-1] += _one_byte(token)
    if len(between_stars) == 1:
        return between_stars[0] + rb"\Z"
    first, *middle, last = between_stars
    # The earliest match of a middle part always serves, so no key can make this backtrack.
    return first + b"".join(b"(?>.*?%s)" % part for part in middle) + (last and rb".*%s\Z" % last)


def matcher(globs: Collection[str]) -> Callable[[bytes], object]:
    """A function that is true of the keys that match any of them."""
    return re.compile(b"|".join(map(_translate, globs)) if globs else b"(?!)", re.DOTALL).match
