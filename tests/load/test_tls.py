import ssl
import time
import urllib.request

import pytest

from llmbench.load.tls import certificates_loaded_on_use
from tests.load.support import Load, certified, singles


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_context_whose_certificates_wait_for_a_connection_trusts_the_same_servers(
    serve, monkeypatch, tmp_path, is_trusted
):
    server_context, ca_pem = certified()
    (tmp_path / "system.pem").write_text(ca_pem if is_trusted else certified()[1])
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    with certificates_loaded_on_use():
        context = ssl.create_default_context()
    assert (len(context.get_ca_certs()), len(ssl.create_default_context().get_ca_certs())) == (0, 1)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    address = f"{serve(tls=server_context).url}/v1/models"
    if is_trusted:
        with opener.open(address) as reply:
            assert reply.status == 200
    else:
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            opener.open(address)


def test_the_connections_of_the_first_requests_are_opened_before_the_load_begins(serve):
    context, ca_pem = certified()
    server, accepted_s = serve(tls=context), []
    server.verify_request = lambda *_: accepted_s.append(time.monotonic()) or True
    load = Load(server, singles(20, tokens=50, every_s=0.001), ca_pem=ca_pem)
    assert load.statuses == ["ok"] * 20
    assert len(accepted_s) == 20
    assert max(accepted_s) < load.origin


def test_a_certificate_that_is_not_trusted_fails_the_requests_and_not_the_opening(serve):
    load = Load(serve(tls=certified()[0]), singles(20, tokens=50, every_s=0), ca_pem=certified()[1])
    assert all(
        "CERTIFICATE_VERIFY_FAILED" in record.error for record in load.records if record.status == "error"
    )
    assert "error" in load.statuses
