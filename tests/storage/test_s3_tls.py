"""boto3 sends its default checksums after the body only over TLS, where several S3-compatible stores reject them."""

import base64
import hashlib
import io
import ipaddress
import random
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from clipmill.errors import ClipmillError
from clipmill.storage import files, s3
from clipmill.storage.urls import Url
from tests.support.proxy import Proxy

DATA = random.Random(0).randbytes(700_000)


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return str(path)


@pytest.fixture
def older_store(bucket, monkeypatch, tmp_path):
    """Knows only Content-MD5. The next `damaged` bodies lose a bit on their way to it."""
    proxy = Proxy(bucket.endpoint)
    proxy.damaged = 0

    class Handler(proxy.RequestHandlerClass):
        def check(self):
            if "x-amz-checksum" in str(self.headers).lower() or "aws-chunked" in str(self.headers):
                while "Transfer-Encoding" in self.headers and self.rfile.readline() != b"0\r\n":
                    pass
                self.close_connection = True
                return self.refuse(501, "NotImplemented")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT" and proxy.damaged:
                proxy.damaged -= 1
                body = bytes([body[0] ^ 1]) + body[1:]
            digest = base64.b64encode(hashlib.md5(body).digest()).decode()
            if self.headers.get("Content-MD5", digest) != digest:
                return self.refuse(400, "BadDigest")
            connection, self.rfile = self.rfile, io.BytesIO(body)
            self.relay()
            self.rfile = connection
            return None

        def refuse(self, status, code):
            body = f"<Error><Code>{code}</Code></Error>".encode()
            self.answer("refused", status, [("Content-Length", len(body)), ("Connection", "close")], body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = check

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate := self_signed(tmp_path / "certificate.pem"))
    proxy.socket, proxy.RequestHandlerClass = context.wrap_socket(proxy.socket, server_side=True), Handler
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint.replace("http", "https"))
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    monkeypatch.setenv("CLIPMILL_RETRY_SECONDS", "5")
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    with proxy:
        yield proxy


@pytest.mark.parametrize("copies", [1, 9], ids=["small", "multipart"])
def test_uploads_pass_and_damage_on_the_way_is_caught(bucket, older_store, copies):
    older_store.damaged, url = 2, Url(bucket.url) / "file"
    with files.publish(url) as file:
        file.write(DATA * copies)
    assert older_store.count("refused") == 2
    assert bucket.get("file") == DATA * copies
    assert url.read_bytes() == DATA * copies
    files.remove_tree(url.parent)
    assert bucket.keys() == []


@pytest.mark.parametrize("where", ["environment", "config file"])
def test_the_users_own_setting_holds(bucket, older_store, monkeypatch, tmp_path, where):
    (tmp_path / "config").write_text("[default]\nrequest_checksum_calculation = when_supported\n")
    if where == "environment":
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    else:
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(ClipmillError, match="NotImplemented"):
        files.publish_text(Url(bucket.url) / "file", "text")
