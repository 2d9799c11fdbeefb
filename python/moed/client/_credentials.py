"""TLS and tokens, from files."""

import os
import re
from dataclasses import dataclass

import grpc

from moed.client._addresses import stays_on_host

File = str | os.PathLike[str]

_MAX_FILE_MIB = 4


@dataclass(frozen=True)
class Credentials:
    tls_ca: File | None
    tls_cert: File | None
    tls_key: File | None
    tls_server_name: str | None
    token_file: File | None
    insecure: bool

    @property
    def uses_tls(self) -> bool:
        return (self.tls_ca, self.tls_cert, self.tls_server_name) != (None, None, None)

    def read_tls(self) -> grpc.ChannelCredentials | None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert: a client certificate and its tls_key go together")
        if not self.uses_tls:
            return None
        return grpc.ssl_channel_credentials(
            root_certificates=_read_pem(self.tls_ca, "CERTIFICATE"),
            private_key=_read_pem(self.tls_key, "PRIVATE KEY"),
            certificate_chain=_read_pem(self.tls_cert, "CERTIFICATE"),
        )

    def read_headers(self, address: str) -> tuple[tuple[str, str], ...]:
        if self.token_file is None:
            return ()
        lines = (line.strip() for line in _read_text(self.token_file).splitlines())
        token = next((line for line in lines if line and not line.startswith("#")), None)
        if token is None:
            raise ValueError(f"{self.token_file}: holds no token")
        if not re.fullmatch("[!-~]+", token):
            raise ValueError(f"{self.token_file}: its first token is not one word of ASCII")
        if not (self.uses_tls or self.insecure or stays_on_host(address)):
            raise ValueError(
                f"{self.token_file}: its token would go to {address} in clear text; use TLS, or "
                "allow that with insecure=True"
            )
        return (("authorization", f"Bearer {token}"),)


def _read_text(path: File) -> str:
    limit = _MAX_FILE_MIB << 20
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise ValueError(f"{path}: is larger than {_MAX_FILE_MIB} MiB")
    return text


def _read_pem(path: File | None, label: str) -> bytes | None:
    # Given a bad file, gRPC would only report that it cannot connect.
    if path is None:
        return None
    text = _read_text(path)
    if not re.search(rf"-----BEGIN ([A-Z ]*{label})-----.*-----END \1-----", text, re.DOTALL):
        raise ValueError(f"{path}: holds no whole PEM {label} block")
    if "ENCRYPTED PRIVATE KEY" in text or ",ENCRYPTED" in text:
        raise ValueError(f"{path}: is encrypted; expected a key without a password")
    return text.encode()
