import ssl
import urllib.request

import pytest

from llmbench.load.tls import certificates_loaded_on_use
from tests.load.support import certified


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
