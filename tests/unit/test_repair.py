"""Images as Redis streams them, the key index, and who goes first."""

import asyncio
from contextlib import closing

import pytest

from rreplay import rdb
from rreplay.backlog import Backlog
from rreplay.backlog.index import BARS_MERGE, DELETED, DERIVED, EXPIRED, OVERWROTE, RENEWED, KeyIndex
from rreplay.core.frames import ALL_SLOTS, Frame, pack_part
from rreplay.core.sites.reports import Report
from rreplay.core.sites.routing import KeyRules
from rreplay.rdb.cursor import crc64
from rreplay.repair import install, standing
from rreplay.repair.image import Image, fingerprint
from rreplay.repair.parcels import Parcels, unpack_contents
from rreplay.repair.scope import Scope
from rreplay.repair.verdicts import Action, Terms, decide

EVERYTHING = Scope(ALL_SLOTS, KeyRules(), ("a",))
MARK = b"m" * 40


def rdb_file(records=b"\0\x01k\x01v"):
    body = b"REDIS0010" + records + b"\xff"
    return body + crc64(body).to_bytes(8, "little")


def read(directory, *pieces):
    with closing(Image(directory)) as image:
        for piece in pieces:
            image.feed(piece)
        return [row for _, rows in image.fingerprints(EVERYTHING, 0) for row in rows]


@pytest.mark.parametrize(
    "framing", [b"\n\n$EOF:" + MARK + b"\r\n%s" + MARK, b"$23\r\n%s*1\r\n$4\r\nPING\r\n"]
)
def test_an_image_is_the_same_whole_and_byte_by_byte(tmp_path, framing):
    data = framing % rdb_file()
    expected = [(b"k", fingerprint(0, b"k", rdb.string_digest(b"v"), None))]
    assert read(tmp_path, data) == read(tmp_path, *(bytes([byte]) for byte in data)) == expected


def test_a_wrong_checksum_is_found_before_any_key_is_read(tmp_path):
    with closing(Image(tmp_path)) as image, pytest.raises(rdb.RdbError, match="checksum"):
        image.feed(b"$23\r\n" + rdb_file().replace(b"v", b"w", 1))


def test_an_unknown_type_is_named_with_its_key(tmp_path):
    data = rdb_file(b"\x63\x03odd\x01v")
    with pytest.raises(rdb.RdbError, match=r"odd.*99"):
        read(tmp_path, b"$%d\r\n%s" % (len(data), data))


def test_the_index_remembers_the_keys_of_frames_that_left_the_ring(tmp_path):
    origin = "a/0/1"
    with closing(Backlog(tmp_path / "rings", 4096)) as backlog:
        index = KeyIndex(tmp_path / "index", backlog)
        backlog.before_discard = index.note
        for seq in range(1, 201):
            command = [b"del", b"key:1"] if seq == 9 else [b"set", b"key:%d" % seq, b"v"]
            part = pack_part([(0, [command])])
            backlog.append(Frame((), origin, seq, seq * 10, {}, ALL_SLOTS, "", 0, 0, 0, 0, (part,)))
        span = {origin: 5}, {origin: 200}
        assert not index.in_rings(*span)
        reopened = KeyIndex(tmp_path / "index", backlog)
        rows = {
            key: (at, bool(flags & DELETED)) for page in reopened.between(*span) for _, key, at, flags in page
        }
        assert reopened.knows(*span)
        assert rows == {b"key:%d" % n: (n * 10, False) for n in range(6, 201) if n != 9} | {
            b"key:1": (90, True)
        }
        reopened.drop(origin)
        assert not reopened.knows(*span)


def test_the_keys_of_many_small_frames_come_in_few_pages(tmp_path):
    origin, keys = "a/0/1", [b"key:%d" % n for n in range(450)]
    with closing(Backlog(tmp_path / "rings", 4 << 20)) as backlog:
        for seq, key in enumerate(keys, 1):
            part = pack_part([(0, [[b"del", key]])])
            backlog.append(Frame((), origin, seq, seq, {}, ALL_SLOTS, "", 0, 0, 0, 0, (part,)))
        pages = list(KeyIndex(tmp_path / "index", backlog).between({}, {origin: len(keys)}))
    assert [key for page in pages for _, key, _, _ in page] == keys
    assert len(pages) == 3


def plan(me, phases, winners=()):
    reports = {
        s: Report(s, "0", ALL_SLOTS, f"{s}/0/1", 0, {}, {}, "", "", phase) for s, phase in phases.items()
    }
    peers = [standing.Peer(r, "1:z" * (r.phase == "live"), True, True) for s, r in reports.items() if s != me]
    found = standing.plan(reports[me], [], peers, winners, every_site=False)
    return "waits" if isinstance(found, str) else "founds" if found.founds else "copies"


@pytest.mark.parametrize(
    ("phases", "winners", "expected"),
    [
        ({"a": "waiting", "b": "waiting"}, (), ["founds", "waits"]),
        ({"a": "waiting", "b": "waiting"}, ("b",), ["waits", "founds"]),
        ({"a": "empty", "b": "waiting"}, ("a",), ["waits", "founds"]),
        ({"a": "emptied", "b": "resuming"}, (), ["waits", "founds"]),
        ({"a": "waiting", "b": "waiting", "z": "live"}, (), ["copies", "waits"]),
        ({"a": "waiting", "b": "emptied", "c": "joining", "z": "live"}, (), ["waits", "copies"]),
    ],
)
def test_one_site_founds_and_sites_with_data_join_one_at_a_time(phases, winners, expected):
    assert [plan(site, phases, winners) for site in "ab"] == expected


def test_parcels_begun_while_the_image_arrives_are_those_of_the_whole_image(tmp_path):
    records = b"".join(b"\x00\x06%06d\x3c%060d" % (n, n) for n in range(20_000))
    data = b"REDIS0010" + records + b"\xff" + bytes(8)
    sieves, stream = [EVERYTHING], b"$%d\r\n%b" % (len(data), data)

    async def arrive(image, parcels):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(parcels.make_ahead())
            for at in range(0, len(stream), 30_000):
                image.feed(stream[at : at + 30_000])
                await asyncio.sleep(0.003)

    with closing(Image(tmp_path)) as image:
        asyncio.run(arrive(image, begun := Parcels(image, sieves, 0, 0, None)))
        parcels = list(filter(None, begun))
        assert parcels == list(filter(None, Parcels(image, sieves, 0, 0, None)))
        assert parcels[1:] == list(filter(None, Parcels(image, sieves, 0, parcels[0].steps, None)))
    keys = [key for parcel in parcels for keys in unpack_contents(parcel.body) for key, _, _ in keys.strings]
    assert len(parcels) > 2 and keys == [b"%06d" % n for n in range(20_000)]


@pytest.mark.parametrize(
    ("mine", "theirs", "expected"),
    [
        (DERIVED, 0, Action.KEEP),
        (RENEWED, OVERWROTE | EXPIRED, Action.KEEP),
        (RENEWED, OVERWROTE | DELETED, Action.YIELD),
        (0, OVERWROTE | EXPIRED, Action.YIELD),
    ],
)
def test_a_refill_keeps_the_only_copy_of_what_a_client_derived_or_renewed(mine, theirs, expected):
    assert decide(Terms(True, True), True, False, (2, mine), (1, theirs)) is expected


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [((0, EXPIRED | BARS_MERGE), Action.SHIP), ((1, EXPIRED), Action.TAKE), ((0, BARS_MERGE), Action.TAKE)],
)
def test_across_a_gap_an_expiry_alone_ends_no_key_that_lives_here(theirs, expected):
    assert decide(Terms(False, False, crosses_gap=True), True, False, None, theirs) is expected


def test_a_copy_that_lacks_some_writes_outlasts_each_deadline_in_them():
    writes = ["@expire a 900", "SET b 1 PXAT 800", "persist c", "INCR d"]
    assert install.prolonging(write.encode().split() for write in writes) == [
        [b"pexpireat", b"a", b"900", b"GT"],
        [b"pexpireat", b"b", b"800", b"GT"],
        [b"persist", b"c"],
    ]
