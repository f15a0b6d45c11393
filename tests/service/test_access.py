"""Addresses, tokens and TLS. Every address here is this machine's loopback."""

import shutil
import socket

import pytest

from streampack import PackedLoader
from streampack.cli.main import main
from streampack.errors import ConfigError, WorkerError
from streampack.service.server import listen
from tests.servers import make_certificate
from tests.service.workers import BATCHES, proxy, remote
from tests.support import run_epoch

TOKEN = "s3cret-0123456789"


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_it_binds_to_loopback_by_default(worker):
    assert worker.address[0] == "127.0.0.1"


def test_another_address_needs_a_token_or_the_opt_out(monkeypatch):
    bound = []
    monkeypatch.setattr(socket, "create_server", lambda address, **_: bound.append(address))
    with pytest.raises(ConfigError, match=r"STREAMPACK_TOKEN.*--no-auth"):
        listen("0.0.0.0", 1, is_guarded=False)
    listen("0.0.0.0", 2, is_guarded=True)
    listen("localhost", 3, is_guarded=False)
    assert bound == [("0.0.0.0", 2), ("127.0.0.1", 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "there is no token"),
        (["--token-file", "absent"], "Cannot read the token file"),
        (["--token-file", "empty"], "must hold 1 to 1024"),
        (["--tls-key", "empty"], "without --tls-cert"),
        (["--tls-cert", "empty"], "PEM certificate"),
        (["data.sources=[]", "service.urls=http://127.0.0.1:1"], "needs data.sources"),
    ],
)
def test_wrong_flags_stop_it_before_it_listens(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "c.yaml").write_text("{data: {sources: x}, packing: {max_input_seq_length: 8}}")
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "c.yaml", *arguments])
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named(worker):
    with pytest.raises(ConfigError, match=f"port {worker.address[1]}.*in use"):
        listen(*worker.address, is_guarded=False)


@pytest.mark.slow
@pytest.mark.skipif(not _has_ipv6(), reason="there is no IPv6 loopback")
def test_a_token_on_ipv6_past_the_proxy_variables(plain_config, worker, start, monkeypatch, tmp_path):
    guarded = start(plain_config, "--host", "::1", env={"STREAMPACK_TOKEN": TOKEN}).ready()
    assert guarded.url.startswith("http://[::1]:")
    config, expected = remote(plain_config, guarded), run_epoch(PackedLoader(plain_config))
    with pytest.raises(ConfigError, match="token is missing"):
        PackedLoader(config)
    monkeypatch.setenv("STREAMPACK_TOKEN", TOKEN[:-1])
    with pytest.raises(ConfigError, match="token is wrong") as caught:
        PackedLoader(config)
    with proxy(worker) as mock:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, mock.url)
            monkeypatch.setenv(name.upper(), mock.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("STREAMPACK_TOKEN", TOKEN)
        loader = PackedLoader(config)
        assert run_epoch(loader) == expected
    assert mock.seen == []
    assert [guarded.ask(path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    assert guarded.ask(BATCHES, guarded.batch_request(), {"Authorization": "Bearer \xff"})[0] == 401
    with socket.create_connection(guarded.address) as raw:
        raw.sendall(f"POST {BATCHES} HTTP/1.1\r\nAuthorization : Bearer {TOKEN}\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    guarded.wait_for("connection_error")
    assert TOKEN[:-1] not in f"{guarded.log}{caught.value}{loader.state_dict()}{loader.config}"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_tls_with_token_files(plain_config, start, tmp_path):
    (cert, key), token = make_certificate(tmp_path), str(tmp_path / "token")
    (tmp_path / "token").write_text(TOKEN + "\n")
    secure = start(plain_config, "--tls-cert", cert, "--tls-key", key, "--token-file", token).ready()
    assert secure.url.startswith("https://")
    with PackedLoader(remote(plain_config, secure, ca_file=cert, token_file=token)) as loader:
        assert run_epoch(loader) == run_epoch(PackedLoader(plain_config))
    with pytest.raises(WorkerError, match="certificate verify failed"):
        PackedLoader(remote(plain_config, secure, token_file=token, give_up_after=2))


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1:1",
        "http://127.0.0.1:1/?key=hunter2",
        "127.0.0.1:1",
        "ftp://127.0.0.1:1",
        "http://127.0.0.1:hunter2",
        "http://[::1",
        "http://",
    ],
)
def test_a_wrong_url_is_refused_without_being_repeated(plain_config, url):
    with pytest.raises(ConfigError, match=r"service\.urls\.0 must look like") as caught:
        PackedLoader(remote(plain_config, url))
    assert "hunter2" not in str(caught.value)
