"""Workers that die, freeze, come back or send rubbish cost a trainer no batch."""

import contextlib
import itertools
import multiprocessing
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from streampack import PackedLoader, load_config
from streampack.errors import ConfigError, WorkerError
from streampack.loader.client.replica import Interrupt, Replica
from tests.service.workers import BATCHES, PATIENCE, eventually, proxy, remote
from tests.support import endlessly, random_lengths, run_epoch, snapshot, write_lengths

pytestmark = pytest.mark.slow


class Comparison:
    """A remote loader's stream, checked batch by batch against the local one."""

    def __init__(self, config, *workers, **service):
        self.loader = PackedLoader(remote(config, *workers, **service))
        self._pairs = zip(endlessly(self.loader), endlessly(PackedLoader(config)), strict=True)

    def advance(self, steps):
        for there, here in itertools.islice(self._pairs, steps):
            assert snapshot(there) == snapshot(here)
        return True


@pytest.mark.long
def test_killing_freezing_and_restarting_a_worker_loses_and_repeats_nothing(plain_config, worker, start):
    victim = start(plain_config).ready()
    stream = Comparison(plain_config, victim, worker, prefetch=1, timeout=2)
    stream.advance(10)
    assert victim.served()

    victim.process.send_signal(signal.SIGSTOP)
    stream.advance(40)
    assert (frozen := stream.loader.stats.worker_restarts) >= 1
    victim.process.send_signal(signal.SIGCONT)
    before = victim.served()
    eventually(lambda: stream.advance(5) and victim.served() > before + 2)

    victim.kill()
    stream.advance(40)
    assert stream.loader.stats.worker_restarts > frozen
    reborn = start(plain_config, port=victim.address[1]).ready()
    eventually(lambda: stream.advance(5) and reborn.served())

    alone = Comparison(plain_config, reborn, prefetch=1)
    alone.advance(3)
    reborn.kill()
    start(plain_config, port=victim.address[1])  # the trainer waits while it starts
    alone.advance(60)


def test_a_worker_that_comes_back_with_other_data_is_not_believed(plain_config, worker, start, tmp_path):
    write_lengths(tmp_path / "other", random_lengths(301, seed=1), per_shard=50)
    other = start(load_config(plain_config, [f"data.sources={tmp_path}/other"]).model_dump()).ready()
    with proxy(worker) as server:
        alone, both = Comparison(plain_config, server), Comparison(plain_config, server, worker)
        server.worker = other
        both.advance(80)
        with pytest.raises(ConfigError, match=f"{worker.fingerprint}.*{other.fingerprint}"):
            alone.advance(1)
    with pytest.raises(ConfigError, match=f"different data.*{worker.fingerprint}.*{other.fingerprint}"):
        eventually(lambda: not PackedLoader(remote(plain_config, worker, other)))
    Comparison(plain_config, other, worker, fingerprint=worker.fingerprint).advance(40)


def _replay():
    answers = []
    return lambda answer: answers.append(answer) or answers[0]


SPOILERS = {
    "flipped": lambda: lambda answer: answer[:-9] + bytes([answer[-9] ^ 1]) + answer[-8:],
    "cut": lambda: lambda answer: answer[:-100],
    "silent": lambda: lambda answer: b"",
    "not http": lambda: lambda answer: b"\x1b[2Jhello\r\n\r\n",
    "gateway": lambda: lambda answer: b"HTTP/1.1 404 -\r\nContent-Length: 2\r\n\r\nno",
    "vast": lambda: lambda answer: b"HTTP/1.1 200 -\r\nContent-Length: 99999999999999\r\n\r\n",
    "forged end": lambda: lambda answer: b'HTTP/1.1 416 -\r\n\r\n{"reason":"past_end","message":""}',
    "replayed": _replay,
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_damaged_answer_goes_to_another_worker(plain_config, worker, name):
    with proxy(worker, SPOILERS[name]()) as bad:
        stream = Comparison(plain_config, bad, worker)
        stream.advance(76)
    assert stream.loader.stats.worker_restarts >= 1


@pytest.mark.parametrize("packs", [b"1", b"999999", b"many"])
def test_a_wrong_hint_at_the_epochs_length_changes_no_batch(plain_config, worker, packs):
    with proxy(worker, lambda answer: answer.replace(b"Packs: 151", b"Packs: " + packs)) as server:
        Comparison(plain_config, server).advance(76)
    assert sum(path == BATCHES for path, _ in server.seen) >= 12


def test_giving_up_lists_what_was_tried_and_the_loop_can_go_on(plain_config, worker):
    spoilers = [SPOILERS["flipped"]()]
    with proxy(worker, lambda answer: spoilers[0](answer)) as bad, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}"
        loader = PackedLoader(remote(plain_config, dead, bad, give_up_after=3))
        with pytest.raises(WorkerError, match="within 3 seconds") as caught:
            run_epoch(loader)
        lines = str(caught.value).splitlines()[1:]
        assert [line.split()[0] for line in lines] == [dead, bad.url]
        assert "Connection refused" in lines[0] and "fails its checksum" in lines[1]
        spoilers[0] = lambda answer: answer
        assert run_epoch(loader) == run_epoch(PackedLoader(plain_config))


def test_start_up_gives_up_on_a_worker_that_never_answers(plain_config):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(WorkerError, match=rf"(?s)within 0.3 seconds.*{url} \(tried"):
            PackedLoader(remote(plain_config, url, give_up_after=0.3))


@pytest.mark.parametrize(
    "sent", [b"", b"HTTP/1.1 200 -\r\nContent-Length: 9\r\n\r\nhalf"], ids=["head", "body"]
)
def test_an_interrupt_ends_the_wait_for_an_answer_and_hangs_up(sent):
    interrupt = Interrupt()
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:
        replica = Replica(f"http://127.0.0.1:{server.getsockname()[1]}", "url", None, 10 * PATIENCE, None)
        asking = thread.submit(replica.ask, "/readyz", None, interrupt)
        with server.accept()[0] as connection:
            assert connection.recv(4096).startswith(b"GET /readyz")
            connection.sendall(sent)
            interrupt.set()
            assert isinstance(asking.exception(PATIENCE), ConnectionError)
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_a_connection_is_used_again_but_not_by_a_forked_child(worker):
    def local_ports():
        assert replica.ask("/readyz", None, Interrupt()).body == b"ready\n"
        connections = psutil.Process().net_connections()
        return {each.laddr.port for each in connections if each.raddr == worker.address}

    def in_the_child():
        assert local_ports() - ports

    replica = Replica(worker.url, "url", None, PATIENCE, None)
    ports = local_ports()
    (child := multiprocessing.get_context("fork").Process(target=in_the_child)).start()
    child.join()
    assert child.exitcode == 0 and local_ports() <= ports
    replica.close()


def test_an_answer_that_a_proxy_cuts_into_chunks_is_whole(plain_config, worker):
    def in_chunks(answer):
        head, _, body = answer.partition(b"\r\n\r\n")
        head = head.replace(b"Content-Length: %d" % len(body), b"Transfer-Encoding: chunked")
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:99], body[99:], b""))
        return head + b"\r\n\r\n" + chunks

    with proxy(worker, in_chunks) as server:
        stream = Comparison(plain_config, server)
        stream.advance(20)
    assert stream.loader.stats.worker_restarts == 0
