"""Indexing, zstd shards, and reading from a distant server, on the standard workload."""

import shutil
import tarfile
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import workload
from benchmarks.loader import our_epoch, peer_epoch
from benchmarks.server import distant_server
from benchmarks.timing import race, table
from streampack import PackedLoader
from streampack.formats.tar.indexer import index_shard
from streampack.storage.files import Storage

DELAY = 0.03


def scan_with_tarfile(shards):
    for shard in shards:
        with tarfile.open(shard) as archive:
            assert [(member.name, member.offset_data, member.size) for member in archive]


def download(urls, folder):
    """Copies all files at once, in one request each: the least that filling a cache can cost."""

    def copy(url):
        with opener.open(url) as answer, open(Path(folder, url.rpartition("/")[2]), "wb") as file:
            shutil.copyfileobj(answer, file, 1 << 20)

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with ThreadPoolExecutor(len(urls)) as pool:
        list(pool.map(copy, urls))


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
        with distant_server(root / "tar", DELAY) as (url, _):

            def cold_epoch():
                storage = {"cache_dir": tempfile.mkdtemp(dir=root)}
                our_epoch(PackedLoader(workload.standard_config(url, storage=storage)), tokens)()

            urls = [f"{url}/{shard.name}" for shard in shards]
            compare(
                "HTTP with 30 ms a request, empty cache, start-up included",
                cold_epoch,
                "webdataset",
                peer_epoch(workload.webdataset_loader(urls), tokens),
            )
            compare(
                "The same", cold_epoch, "only downloading", lambda: download(urls, tempfile.mkdtemp(dir=root))
            )
        table("Storage, M tokens/s", ["Work", "Peer", "Streampack", "Peer's rate", "Ratio"], rows)


if __name__ == "__main__":
    main()
