import asyncio
import contextlib
import datetime
import random
import ssl
import time

import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st
from mesh_kit import MB, SECRET, caught_up, linked, make_frame, on_net, until

from rreplay.config import Peer, Tls
from rreplay.core.frames import Part, encode_frame, pack_part, site_uuid
from rreplay.errors import UserError
from rreplay.link import Mesh, connection, mesh, network
from rreplay.link.identity import load_identity
from rreplay.link.messages import Gossip, Hello, ProtocolError, Subscribe, Update, decode_message, encode
from rreplay.link.wire import CALLS, CONTROL, FRAMES, Lane, Reader

NEW_SECRET = "n" * 32
X = "x/0/1"


def chunk(number, payload):
    lane = Lane(number)
    lane.put(payload)
    return lane.take_chunk()


def frame_chunk(seq=1, **changes):
    return chunk(FRAMES, encode_frame(msgspec.structs.replace(make_frame(X, seq), **changes)))


@contextlib.asynccontextmanager
async def scripted_peer(agent, versions=(1, 1)):
    """Site x, which has the secret and says what the test makes it say."""
    reader, writer = await asyncio.open_connection(*agent.address, ssl=load_identity(agent.config).client)
    writer.write(chunk(CONTROL, encode(Hello(*versions, "x", "1", "instance", 1))))
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def issue_certificates(directory, names):
    """A CA, and for each name the settings of a certificate from it."""
    now = datetime.datetime.now(datetime.UTC)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", *names)}
    for name, key in keys.items():
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common}") for common in ("ca", name))
        days = [now + datetime.timedelta(days) for days in (-1, 1)]
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), *days
        )
        builder = builder.add_extension(x509.BasicConstraints(name == "ca", None), critical=True)
        pem = serialization.Encoding.PEM
        (directory / f"{name}.crt").write_bytes(builder.sign(keys["ca"], hashes.SHA256()).public_bytes(pem))
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (directory / f"{name}.key").write_bytes(private)
    return [
        Tls(
            ca_file=directory / "ca.crt",
            cert_file=directory / f"{name}.crt",
            key_file=directory / f"{name}.key",
        )
        for name in names
    ]


@given(
    st.lists(st.tuples(st.integers(0, CALLS), st.binary(max_size=50))), st.integers(1, 20), st.integers(1, 99)
)
def test_interleaved_messages_survive_any_chunking(messages, chunk_bytes, read_bytes):
    lanes, stream, reader = [Lane(number) for number in range(3)], b"", Reader()
    for number, payload in messages:
        lanes[number].put(payload)
    while waiting := [lane for lane in lanes if lane.messages]:
        stream += b"".join(lane.take_chunk(chunk_bytes) for lane in waiting)
    got = [m for start in range(0, len(stream), read_bytes) for m in reader.feed(stream[start:][:read_bytes])]
    assert sorted(got, key=lambda message: message[0]) == sorted(messages, key=lambda message: message[0])


def test_a_message_past_the_limit_is_refused_before_it_ends():
    reader, endless = Reader(), b"\x80" + (128 * 1024).to_bytes(4) + bytes(128 * 1024)
    with pytest.raises(ProtocolError, match="longer than"):
        for _ in range(513):
            list(reader.feed(endless))


@on_net
async def test_a_port_in_use_is_a_user_error(net):
    a = await net.agent("a")
    with pytest.raises(UserError, match="address already in use"):
        await Mesh(a.config, a.backlog, "2").run()


@on_net
async def test_a_wrong_secret_is_refused_and_counted(net, caplog):
    a, b = await net.agent("a", secrets=(NEW_SECRET,)), await net.agent("b")
    a.write()
    a.dial(b)
    await until(lambda: b.rejected("tls") and "same secret" in a.error("b"))
    assert (b.mesh.sites(), b.last(a)) == ({"b"}, 0)
    assert NEW_SECRET not in caplog.text + str(a.mesh.stats())


@on_net
async def test_a_client_without_a_certificate_is_told_nothing(net):
    a = await net.agent("a")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    reader, writer = await asyncio.open_connection(*a.address, ssl=context)
    with contextlib.closing(writer), contextlib.suppress(OSError):
        assert await reader.read() == b""
    await until(lambda: a.rejected("tls") == 1)


@pytest.mark.parametrize("rotating", [(NEW_SECRET, SECRET), (SECRET, NEW_SECRET)], ids=["new", "old"])
@on_net
async def test_any_secret_in_common_links_two_sites(net, rotating):
    a, b = await net.agent("a", secrets=rotating), await net.agent("b")
    c, d = await net.agent("c", secrets=(NEW_SECRET,)), await net.agent("d", secrets=rotating[::-1])
    a.dial(b)
    c.dial(a)
    d.dial(a)
    await linked([a, b, c, d], 3)
    a.configure(secrets=(NEW_SECRET,))
    await linked([a, c, d], 2)
    assert not a.mesh.reachable("b")


@on_net
async def test_the_user_s_own_certificates_must_name_the_site(net):
    for_a, for_b = issue_certificates(net.directory, "ab")
    a, b = await net.agent("a", tls=for_a, secrets=()), await net.agent("b", tls=for_b)
    misnamed, secret_only = await net.agent("c", tls=for_b), await net.agent("d")
    for agent in (b, misnamed, secret_only):
        agent.dial(a)
    await until(lambda: a.mesh.reachable("b") and a.rejected("site_name") and a.rejected("tls"))
    await until(lambda: "does not name it" in misnamed.error("a"))
    assert a.mesh.sites() == set("ab")
    with pytest.raises(UserError, match="cannot load the link certificates"):
        a.configure(tls=msgspec.structs.replace(for_a, key_file=for_b.key_file))


@on_net
async def test_an_address_that_leads_to_another_site_is_reported(net):
    a, b = await net.agent("a"), await net.agent("b")
    a.configure(peers={"c": Peer(addresses=(b.address,))})
    await until(lambda: "leads to site b" in a.error("c"))
    assert not a.mesh.reachable("b")


@on_net
async def test_versions_are_agreed_or_refused_clearly(net):
    a = await net.agent("a")
    async with scripted_peer(a, versions=(2, 3)) as (reader, _):
        *_, (_, last) = Reader().feed(await reader.read())
    assert "upgrade the older agent" in decode_message(last).detail
    async with scripted_peer(a, versions=(1, 3)):
        await until(lambda: a.peer("x").get("version") == 1)


BAD_INPUT = {
    "flipped byte": (frame_chunk()[:-1] + b"?", "corrupt_frame"),
    "bomb": (frame_chunk(parts=(Part(None, 1, 10, pack_part([(0, [[bytes(MB)]])]).body),)), "corrupt_frame"),
    "not zstd": (frame_chunk(parts=(Part(None, 1, 5, b"noise"),)), "corrupt_frame"),
    "long path": (frame_chunk(path=(b"site",) * 64), "corrupt_frame"),
    "long origin": (frame_chunk(origin="x" * 300), "corrupt_frame"),
    "timestamp": (frame_chunk(timestamp=2**63), "corrupt_frame"),
    "noise": (random.Random(1).randbytes(100), "bad_message"),
    "nesting": (chunk(CONTROL, b"\x81\xa1x" + b"\x91" * 100_000), "bad_message"),
    "report": (
        chunk(CONTROL, encode(Gossip([Update(("report", "x", "0"), 1, "x/1", 5, False)]))),
        "bad_message",
    ),
    "delta": (chunk(CONTROL, encode(Gossip([Update(("node", "x/1"), 1, "x/1", [], True)]))), "bad_message"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
@on_net
async def test_bad_input_closes_only_its_own_link(net, case):
    a, b = await net.sites("ab")
    data, reason = BAD_INPUT[case]
    async with scripted_peer(a) as (_, writer):
        writer.write(data + frame_chunk())
        await until(lambda: a.rejected(reason) == 1)
    b.write()
    await caught_up(b, a)
    assert a.backlog.origins() == [b.origin]
    assert (a.peer("x")["state"], a.peer("b")["connects"]) == ("down", 1)


@on_net
async def test_loops_and_second_copies_are_dropped_and_a_gap_is_requested_again(net):
    a = await net.agent("a")
    async with scripted_peer(a) as (reader, writer):
        writer.write(
            chunk(
                CONTROL,
                encode({"t": "heartbeat", "clock_us": 0, "stamp_us": 0, "echo_us": None, "have": {X: 3}}),
            )
        )
        await until(lambda: a.mesh.stats()["upstreams"])
        writer.write(frame_chunk() * 2 + frame_chunk(path=(site_uuid("x"), site_uuid("a"))) + frame_chunk(3))
        messages, wire = [], Reader()
        while Subscribe(X, 2) not in messages:
            messages += [decode_message(payload) for _, payload in wire.feed(await reader.read(MB))]
    stats = a.mesh.stats()
    assert (a.backlog.last(X), stats["duplicates"], stats["loops_dropped"]) == (1, 1, 1)


@on_net
async def test_noise_and_idle_connections_do_not_keep_a_peer_out(net):
    a, b = await net.agent("a"), await net.agent("b")
    idle = [await asyncio.open_connection(*a.address) for _ in range(network.MAX_UNAUTHENTICATED + 5)]
    await until(lambda: a.rejected("too_many") == 5)
    for reader, _ in idle[:5]:
        assert await reader.read() == b""
    idle[-1][1].write(b"GET / HTTP/1.1\r\n\r\n")
    b.dial(a)
    await until(lambda: a.rejected("tls") == 1 and a.mesh.reachable("b"))
    for _, writer in idle:
        writer.close()


@on_net
async def test_two_sites_that_dial_each_other_keep_one_link_and_redial_after_a_cut(net):
    a, b = await net.agent("a"), await net.agent("b")
    tunnels = await net.tunnel(a), await net.tunnel(b)
    b.dial(a, through=tunnels[0])
    a.dial(b, through=tunnels[1])
    await linked([a, b], 1)
    for tunnel in tunnels:
        tunnel.cut()
    await until(lambda: not a.mesh.reachable("b"))
    a.write(5)
    for tunnel in tunnels:
        tunnel.shut = False
    await caught_up(a, b)
    assert b.frames_from_other_sites() == 5


@on_net
async def test_a_capped_link_is_slow_but_a_long_frame_is_not_taken_for_silence(net, monkeypatch):
    monkeypatch.setattr(mesh, "TICK_S", tick_s := 0.05)
    a, b = await net.agent("a"), await net.agent("b")
    a.dial(b, bandwidth=MB)
    started = time.monotonic()
    a.write(size=MB)
    await caught_up(a, b)
    assert time.monotonic() - started > 0.7 > connection.SILENT_TICKS * tick_s
    assert b.peer("a")["connects"] == 1


@on_net
async def test_a_peer_that_does_not_read_leaves_frames_in_the_ring(net):
    a = await net.agent("a")
    async with scripted_peer(a) as (_, writer):
        writer.write(chunk(CONTROL, encode(Subscribe(a.origin, 1))))
        a.write(50, size=MB)
        await until(lambda: "nothing heard" in a.error("x"))
    assert 0 < a.peer("x")["frames_sent"] < 20
