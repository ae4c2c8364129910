"""Forms of the stream that only some servers produce."""

import pytest

from rreplay.core.tailing.commands import KeySpec, normal_form

SPECS = {b"json.mset": KeySpec(1, -1, 3), b"json.set": KeySpec(1, 1, 1), b"ft.create": KeySpec(0, 0, 0)}


def text(item):
    return item.decode() if isinstance(item, bytes) else "[" + " ".join(map(text, item)) + "]"


@pytest.mark.parametrize(
    ("streamed", "expected"),
    [
        ("SET k v IFEQ KEEPTTL PXAT 5", "[set k v PXAT 5]"),
        ("MSETEX 2 a 1 b 2 NX exat 5", "[set a 1 PXAT 5000] [set b 2 PXAT 5000]"),
        ("HGETDEL h FIELDS 2 f FIELDS", "[hdel h f FIELDS]"),
        ("HSETEX h FNX FIELDS 1 KEEPTTL PXAT", "[hset h KEEPTTL PXAT]"),
        ("HSETEX h KEEPTTL FIELDS 1 f 1.5", "[@hkeep h f 1.5]"),
        ("XDELEX s KEEPREF IDS 2 1-0 2-0", "[@xtake s [xdel s 1-0 2-0]]"),
        ("XDELEX s IDS 1 1-0 ACKED", "[@xtake s [XDELEX s IDS 1 1-0 ACKED]]"),
        ("XADD s KEEPREF MAXLEN = 2 LIMIT 9 1-0 f v", "[@xadd s 1-0 f v] [@xtake s [xtrim s MAXLEN 2]]"),
        ("XADD s IDMP p i 1-0 f v", "[@xadd s 1-0 f v]"),
        ("XTRIM s MINID = 5-0 LIMIT 9 ACKED", "[@xtake s [xtrim s MINID 5-0 ACKED]]"),
        ("PFDEBUG TODENSE k", "[@run k [PFDEBUG TODENSE k]]"),
        ("LMOVEM a b LEFT RIGHT", "[@pop a L 1] [@fetch b]"),
        ("LMOVEM a b RIGHT LEFT COUNT 3 BULK", "[@ltake a [rpop a 3]] [@fetch b]"),
        ("LMOVEM a a LEFT RIGHT EXACTLY 2 OBO", "[@fetch a]"),
        ("CLUSTER SETSLOT 1 STABLE", ""),
        ("TRIMSLOTS RANGES 1 0 9", ""),
        ("JSON.SET k $ 1", "[@run k [JSON.SET k $ 1]]"),
        ("JSON.MSET a $ 1 b $ 2", "[@fetch a] [@fetch b]"),
        ("FT.CREATE index", "[@run __rreplay [FT.CREATE index]]"),
    ],
)
def test_a_streamed_command_gets_its_normal_form(streamed, expected):
    assert " ".join(map(text, normal_form(streamed.encode().split(), SPECS))) == expected
