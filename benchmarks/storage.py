"""Indexing, zstd shards, and reading from a distant server, on the standard workload."""

import asyncio
import contextlib
import multiprocessing
import shutil
import socket
import tarfile
import tempfile
from pathlib import Path

from aiohttp import web

from benchmarks import workload
from benchmarks.loader import our_epoch, peer_epoch
from benchmarks.timing import race, table
from streampack import PackedLoader
from streampack.formats.tar.indexer import index_shard
from streampack.storage.files import Storage

DELAY, RANKS = 0.03, 8


def _serve(folder, listener, sent):
    async def send(request):
        await asyncio.sleep(DELAY)
        path = folder / request.match_info["name"]
        if not path.is_file():
            raise web.HTTPNotFound
        sent.value += len(range(path.stat().st_size)[request.http_range])
        return web.FileResponse(path)

    app = web.Application()
    app.router.add_get("/{name}", send)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextlib.contextmanager
def distant_server(folder):
    """A file server on loopback that waits before each answer. Yields its URL and a count of bytes."""
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sent = context.RawValue("q")
        process = context.Process(target=_serve, args=(folder, listener, sent))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", sent
        finally:
            process.kill()
            process.join()


def scan_with_tarfile(shards):
    for shard in shards:
        with tarfile.open(shard) as archive:
            assert [(member.name, member.offset_data, member.size) for member in archive]


def main():
    with tempfile.TemporaryDirectory() as name:
        root, rows = Path(name), []
        tokens = workload.write_standard(root / "tar")
        workload.write_standard(root / "zstd", compress="zstd")
        shards, storage = sorted(root.glob("tar/*.tar")), Storage()

        def compare(work, ours, peer_name, peer):
            seconds = race({"ours": ours, "peer": peer}, rounds=3)
            rates = (f"{tokens / seconds[side] / 1e6:.1f}" for side in ("ours", "peer"))
            rows.append([work, peer_name, *rates, f"{seconds['peer'] / seconds['ours']:.1f}x"])

        compare(
            "Indexing, with checksums",
            lambda: [index_shard(str(shard), storage, {}) for shard in shards],
            "a `tarfile` scan of headers",
            lambda: scan_with_tarfile(shards),
        )
        compare(
            "Loading `.tar.zst`",
            our_epoch(PackedLoader(workload.standard_config(root / "zstd")), tokens),
            "webdataset on plain tar",
            peer_epoch(workload.webdataset_loader(shards), tokens),
        )
        with distant_server(root / "tar") as (url, sent):

            def cold_loader(rank=0, world_size=1, **sections):
                shutil.rmtree(root / "cache", ignore_errors=True)
                config = workload.standard_config(url, storage={"cache_dir": root / "cache"}, **sections)
                return PackedLoader(config, rank=rank, world_size=world_size)

            compare(
                "HTTP with 30 ms a request, empty cache, start-up included",
                lambda: our_epoch(cold_loader(), tokens)(),
                "webdataset",
                peer_epoch(workload.webdataset_loader([f"{url}/{shard.name}" for shard in shards]), tokens),
            )
            table("Storage, M tokens/s", ["Work", "Peer", "Streampack", "Peer's rate", "Ratio"], rows)
            rows = []
            for lanes in (1, RANKS):
                sent.value = 0
                loaders = (cold_loader(rank, RANKS, data={"lanes": lanes}) for rank in range(RANKS))
                assert sum(batch.num_tokens for loader in loaders for batch in loader) == tokens
                rows.append([lanes, f"{sent.value / sum(shard.stat().st_size for shard in shards):.2f}"])
            table(
                f"{RANKS} ranks, each with a cache of its own",
                ["Lanes", "Bytes fetched / bytes stored"],
                rows,
            )


if __name__ == "__main__":
    main()
