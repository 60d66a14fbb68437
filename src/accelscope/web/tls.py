"""The TLS context for the settings, and the names in a client's certificate."""

import ctypes
import ipaddress
import os
import ssl
from contextlib import suppress
from typing import Any

from accelscope.web.access_file import Tls

_MFD_CLOEXEC = 1
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}


def _memory_file() -> int:
    """Through libc, since conda's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"pem", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def make_context(settings: Tls) -> ssl.SSLContext:
    """Raises ValueError with the cause."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _VERSIONS[settings.min_version]
    context.maximum_version = _VERSIONS[settings.max_version]
    context.options |= ssl.OP_NO_RENEGOTIATION
    # The ssl module loads a key only from a path, and an inline one must not reach a disk.
    with os.fdopen(_memory_file(), "wb", buffering=0) as file:
        file.write(settings.cert + b"\n" + settings.key)
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=_refuse_password)
        except ssl.SSLError as error:
            cause = _reason(error, "expected PEM")
            raise ValueError(f"the certificate and key cannot be used: {cause}") from None
    if settings.client_ca:
        # Optional here, because a kubelet's probe has none. The gate requires it of other paths.
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate will do, as in Go
        try:
            context.load_verify_locations(cadata=settings.client_ca.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise ValueError("the client CA cannot be used: expected PEM certificates") from None
    return context


def alternative_names(certificate: dict[str, Any]) -> set[str]:
    names = set()
    for kind, name in certificate.get("subjectAltName", ()):
        if kind in ("DNS", "email", "URI"):
            names.add(name)
        elif kind == "IP Address":
            with suppress(ValueError):
                names.add(str(ipaddress.ip_address(name.strip())))
    return names


def _reason(error: ssl.SSLError, otherwise: str) -> str:
    return (error.reason or "").lower().replace("_", " ") or otherwise


def _refuse_password() -> str:
    raise ValueError("the key is encrypted; store it without a passphrase")
