"""Mutual TLS 1.3, from the shared secret or from the user's own CA.

Each secret yields a CA key, the same at every site. An agent signs a fresh certificate with its
first secret and has its other secrets cross-sign that CA, so two agents trust each other whenever
they have any secret in common, in any order.
"""

import datetime
import functools
import hashlib
import secrets
import ssl
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from rreplay.config import Config
from rreplay.errors import UserError

_NOT_BEFORE = datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)
_NOT_AFTER = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)


class Identity(NamedTuple):
    server: ssl.SSLContext
    client: ssl.SSLContext
    checks_names: bool


def load_identity(config: Config) -> Identity:
    tls = config.tls
    if tls is None:
        return _from_secrets(config.secrets)

    def load(context: ssl.SSLContext) -> None:
        context.load_verify_locations(tls.ca_file)
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # never prompt

    try:
        return _identity(load, checks_names=True)
    except OSError as error:
        raise UserError(
            f"cannot load the link certificates ({error.strerror}); check that tls.ca_file, tls.cert_file "
            "and tls.key_file are readable PEM files, and that the key is the certificate's and not encrypted"
        ) from error


def certified_names(certificate: dict[str, Any]) -> set[str]:
    """The site names that a certificate from `getpeercert` vouches for, in lower case."""
    names = [name for kind, name in certificate.get("subjectAltName", ()) if kind == "DNS"]
    names += [name for part in certificate.get("subject", ()) for kind, name in part if kind == "commonName"]
    return {name.lower() for name in names}


def _identity(load: Callable[[ssl.SSLContext], None], checks_names: bool) -> Identity:
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server.num_tickets = 0
    for context in (server, client):
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # an address may be a tunnel; it is the site name that is checked
        context.verify_mode = ssl.CERT_REQUIRED
        load(context)
    return Identity(server, client, checks_names)


def _from_secrets(shared: Sequence[str]) -> Identity:
    current, *others = authorities = [_authority(secret) for secret in dict.fromkeys(shared)]
    key = Ed25519PrivateKey.generate()
    password = secrets.token_bytes(32)
    chain = _certificate(key, current, ca=False)
    chain += b"".join(_certificate(current, other, ca=True) for other in others)
    trusted = b"".join(_certificate(authority, authority, ca=True) for authority in authorities)
    encryption = serialization.BestAvailableEncryption(password)

    # The ssl module reads keys only from files.
    with tempfile.NamedTemporaryFile() as file:
        file.write(
            key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        )
        file.write(chain)
        file.flush()

        def load(context: ssl.SSLContext) -> None:
            context.load_verify_locations(cadata=trusted.decode())
            context.load_cert_chain(file.name, password=password)

        return _identity(load, checks_names=False)


@functools.lru_cache(maxsize=4)
def _authority(secret: str) -> Ed25519PrivateKey:
    # Anyone who connects sees a certificate and can test guesses against it, so guessing is made slow.
    seed = hashlib.scrypt(secret.encode(), salt=b"rreplay link authority 1", n=2**14, r=8, p=1, dklen=32)
    return Ed25519PrivateKey.from_private_bytes(seed)


def _name(key: Ed25519PrivateKey) -> x509.Name:
    digest = hashlib.sha256(key.public_key().public_bytes_raw()).hexdigest()
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"rreplay {digest[:32]}")])


def _certificate(subject: Ed25519PrivateKey, issuer: Ed25519PrivateKey, ca: bool) -> bytes:
    builder = x509.CertificateBuilder(
        _name(issuer),
        _name(subject),
        subject.public_key(),
        x509.random_serial_number(),
        _NOT_BEFORE,
        _NOT_AFTER,
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
    return builder.sign(issuer, None).public_bytes(serialization.Encoding.PEM)
