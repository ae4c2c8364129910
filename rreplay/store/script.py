"""The apply script, and the arguments of one run of it."""

import hashlib
from importlib.resources import files
from typing import NamedTuple

import msgpack

from rreplay.core.frames import Run
from rreplay.core.packed import Packed
from rreplay.core.seals import Seal, encode_seal


class Script(NamedTuple):
    source: bytes
    sha: str


def _script(flags: str, body: bytes) -> Script:
    source = f"#!lua flags={flags}\n".encode() + body
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())


_APPLY = b"".join(files("rreplay.store").joinpath(name).read_bytes() for name in ("fence.lua", "apply.lua"))

APPLY = _script("allow-cross-slot-keys", _APPLY)
SEAL = _script("allow-cross-slot-keys,allow-oom", _APPLY)
"""For a batch that adds no data, and so may run at the memory limit."""

RENEW = _script(
    "allow-cross-slot-keys,allow-oom",
    b"""if redis.call('hget', ARGV[1], 'end') ~= ARGV[2] then return 0 end
local time = redis.call('time')
local now = string.format('%.0f', time[1] * 1000 + math.floor(time[2] / 1000))
redis.call('hmset', ARGV[1], 'at', now, unpack(ARGV, 3))
return 1""",
)
"""Further arguments are fields to set with it."""

START = _script(
    "allow-cross-slot-keys,allow-oom",
    b"""local before = {redis.call('info'), redis.call('exists', ARGV[1])}
redis.call('hincrby', ARGV[1], 'starts', 1)
return before""",
)

FIND = _script(
    "allow-cross-slot-keys,no-writes",
    b"""local found = {}
for tag in string.gmatch(ARGV[2], '....') do
  local key = ARGV[1] .. tag .. '}'
  local seal = redis.pcall('hget', key, 'seal')
  if type(seal) == 'string' then found[#found + 1] = {key, seal} end
  if type(seal) == 'table' and not string.find(seal.err, 'non local key') then return seal end
end
return found""",
)


def arguments(own_key: bytes, previous: bytes, may_create: bool, seal: Seal, runs: list[Run]) -> list[bytes]:
    return [own_key, previous, b"1" if may_create else b"", seal.nonce, encode_seal(seal), _body(runs)]


def _body(runs: list[Run]) -> bytes:
    packer = msgpack.Packer(use_bin_type=False, default=list, buf_size=1024)  # cmsgpack rejects the bin type
    pieces: list[bytes | bytearray] = [packer.pack_array_header(len(runs))]
    for db, commands in runs:
        packed = (
            commands.data if isinstance(commands, Packed) and not commands.is_resp else packer.pack(commands)
        )
        pieces += packer.pack_array_header(2), packer.pack(db), packed
    return b"".join(pieces)
