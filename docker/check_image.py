"""Build the worker's image with buildah, run the worker in it, and compare its batches with local ones.

    python docker/check_image.py [--base IMAGE] [--no-build] [--trainer TORCH]

It needs root and no container engine. Streampack must be installed here too, with its dev extra.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from streampack import PackedLoader, load_config

ROOT = Path(__file__).resolve().parents[1]
IMAGE, TRAINER_IMAGE = "localhost/streampack-worker", "localhost/streampack-trainer"
START_SECONDS = 300
STORED = ROOT / "tests/stored"
# Data that the image's kernels were not warmed with: sources under STORED, and settings.
CASES = {
    "pooled folders": ("v1/{data,plain}", "packing.algorithm=first_fit_decreasing"),
    "other programs' shards": ("v1/foreign/labelled.tar", "data.lanes=2"),
    "phases": (
        "[{path: mixing/web, weight: 3}, {path: mixing/books, weight: 1}]",
        "data.phases=[{tokens: 300, weights: {web: 1}}, {max_input_seq_length: 128}]",
        "data.holdout=0.1",
    ),
    "token files": (
        "[token_files/megatron/narrow, token_files/megatron/sentences, token_files/datatrove/masked.ds]",
        "packing.algorithm=wrapped",
        "packing.overlong=split",
    ),
    "groups": ("[groups/shards, groups/turns]",),
    "pictures": ("pictures/shards", "packing.max_images_per_bin=2"),
}
CASE_SETTINGS = [
    "packing.max_input_seq_length=96",
    "loader={batch_size: 2, balance: kk}",
    "mb_spec.max_tokens_per_mb=128",
]


def buildah(*arguments):
    return subprocess.run(
        ["buildah", *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def confirm(claim, holds):
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)


def build(image, base, *options):
    options = [*options, "--build-arg", f"BASE={base}"] if base else list(options)
    if bundle := os.environ.get("PIP_CERT"):  # mounted, so that it stays out of the image
        options += ["-v", f"{bundle}:/run/ca.crt:ro", "--build-arg", "PIP_CERT=/run/ca.crt"]
    # Only Docker's format keeps the health check.
    command = ["buildah", "build", "--format", "docker", *options, "-f", ROOT / "docker/Dockerfile"]
    subprocess.run([*command, "-t", image, ROOT], check=True)


def build_trainer(base, torch):
    options = ["--target", "trainer", "--build-arg", f"TORCH={torch}"]
    if os.path.isdir(wheels := os.environ.get("PIP_FIND_LINKS", "")):
        options += ["-v", f"{wheels}:/run/wheels:ro", "--build-arg", "PIP_FIND_LINKS=/run/wheels"]
    build(TRAINER_IMAGE, base, *options)


class Container:
    """Runs commands as the image's user, each with an empty /tmp."""

    def __init__(self, name, data):
        self.root, self._name, self._data = Path(buildah("mount", name)), name, data
        self.config = json.loads(buildah("inspect", name))["Docker"]["config"]

    def command(self, *words, data="ro", options=()):
        scratch = tempfile.mkdtemp(dir=self._data.parent)
        os.chmod(scratch, 0o1777)
        mounts = ["-v", f"{self._data}:/data:{data}", "-v", f"{scratch}:/tmp"]
        mounts += ["-v", f"{ROOT}/docker/demo.yaml:/etc/streampack/config.yaml:ro"]
        return ["buildah", "run", *mounts, *options, self._name, "--", *self.config["Entrypoint"], *words]

    def read_only_command(self, *words):
        """In a mount namespace of its own, since `buildah run` cannot make the root read-only."""
        mounts = (
            'mount --bind "$0" "$0"; mount -o remount,bind,ro "$0"; mount -t tmpfs tmpfs "$0/tmp"; '
            'mount --rbind /proc "$0/proc"; mount --rbind /dev "$0/dev"; '
            'mount --bind -o ro "$1" "$0/data"; shift; exec "$@"'
        )
        enter = ["chroot", f"--userspec={self.config['User']}", self.root, "env", *self.config["Env"]]
        start = ["unshare", "--mount", "sh", "-ec", mounts, self.root, self._data]
        return [*start, *enter, *self.config["Entrypoint"], *words]

    def run(self, *words, **options):
        return subprocess.run(self.command(*words, **options), capture_output=True, text=True)


def files_of_user(container):
    """What the image's user owns in the root. That includes whatever it has made there."""
    user = container.config["User"].partition(":")[0]
    found = subprocess.check_output(["find", container.root, "-xdev", "-uid", user, "-printf", "/%P\n"])
    return found.decode().split()


def wait_until_ready(worker, log):
    """The worker's URL, and the seconds that it took to open the data."""
    deadline = time.monotonic() + START_SECONDS
    while worker.poll() is None and time.monotonic() < deadline:
        lines = [json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{")]
        events = {line["event"]: line for line in lines}
        if "ready" in events:
            return events["listening"]["url"], events["ready"]["seconds"]
        time.sleep(0.1)
    sys.exit(f"FAILED: the worker did not get ready\n{log.read_text()}")


def compare(url, data, settings=("data.sources=demo",)):
    def config(*overrides):
        return load_config(ROOT / "docker/demo.yaml", [*settings, *overrides])

    names, count = ("input_ids", "labels", "position_ids", "cu_seqlens"), 0
    with (
        contextlib.chdir(data),
        PackedLoader(config("data.sources=[]", f"service.urls={url}")) as there,
        PackedLoader(config("service.urls=[]")) as here,
    ):
        steps = len(there)
        for one, other in zip(there, here, strict=True):
            count += one.keys == other.keys and all(
                torch.equal(getattr(one, name), getattr(other, name)) for name in names
            )
        is_same = there.state_dict() == here.state_dict()
    confirm(f"{count} of {steps} batches, and the state, equal local ones", count == steps > 0 and is_same)


def check_contents(container):
    user = container.run("id", "-u").stdout.strip()
    confirm(f"it runs as user {user}", user.isdigit() and user != "0")
    confirm(
        "it has no torch", "No module named 'torch'" in container.run("python", "-c", "import torch").stderr
    )
    refusal = container.run(*container.config["Cmd"])
    confirm("its command refuses to start without a token", "there is no token" in refusal.stderr)
    sizes = container.run("du", "-smx", "/opt", "/").stdout.split()
    print(f"size: {sizes[0]} MiB on a base of {sizes[2]} MiB")


def token_option():
    """Some versions of buildah pass on no variable that is only named."""
    return f"--env=STREAMPACK_TOKEN={os.environ['STREAMPACK_TOKEN']}"


@contextlib.contextmanager
def serving(container, log, settings=()):
    """Yields the worker's URL."""
    options = ["--workingdir=/data", "--env=PYTHONUNBUFFERED=1", token_option()]
    flags = ["--host", "127.0.0.1", "--port", "0"]
    command = container.command(*container.config["Cmd"], *settings, *flags, options=options)
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as worker:
        try:
            url, seconds = wait_until_ready(worker, log)
            print(f"the worker is ready {seconds} s after it began to listen")
            yield url
        finally:
            # Sent to buildah, the signal would not reach the command as it does under an engine.
            for process in (
                psutil.Process(worker.pid).children(recursive=True) if worker.poll() is None else ()
            ):
                if not process.children():
                    process.terminate()
    confirm("SIGTERM drains it", worker.returncode == 0 and '"event": "stopped"' in log.read_text())


def confirm_warm(log):
    confirm("it compiles no kernel", "is compiling its loops" not in log.read_text())


def check_worker(container, folder):
    written = container.run("streampack", "demo", "--out", "/data/demo", "--steps", "0", data="rw")
    confirm(f"it writes the demo shards{written.stderr}", written.returncode == 0)
    log = folder / "log"
    with serving(container, log) as url:
        probe = *container.config["Healthcheck"]["Test"][1:], url.rpartition(":")[2]
        confirm("the health check passes", container.run(*probe).returncode == 0)
        compare(url, folder / "data")
    confirm("the health check then fails", container.run(*probe).returncode == 1)
    confirm_warm(log)


def check_cases(container, folder):
    shutil.copytree(STORED, folder / "data", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.py*"))
    for name, (sources, *own) in CASES.items():
        print(f"{name}:")
        settings = [f"data.sources={sources}", *CASE_SETTINGS, *own]
        with serving(container, folder / "log", settings) as url:
            compare(url, folder / "data", settings)
        confirm_warm(folder / "log")


def check_read_only(container, folder):
    probe = subprocess.run(container.read_only_command("touch", "/var/tmp/x"), capture_output=True, text=True)
    confirm("its root can be mounted read-only", "Read-only file system" in probe.stderr)
    shutil.copy(ROOT / "docker/demo.yaml", folder / "data/config.yaml")
    command = container.read_only_command("streampack", "serve", "/data/config.yaml", "--port", "0")
    log = folder / "read-only.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as worker:
        try:
            compare(wait_until_ready(worker, log)[0], folder / "data")
        finally:
            worker.terminate()


def check_trainer(worker, trainer, folder):
    config = (ROOT / "docker/demo.yaml").read_text()
    with serving(worker, folder / "log") as url:
        (folder / "data/trainer.yaml").write_text(re.sub(r"urls: .*", f"urls: [{url}]", config))
        command = *trainer.config["Cmd"][:-1], "/data/trainer.yaml"
        ended = trainer.run(*command, options=[token_option()])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", ended.stdout)]
    print(ended.stdout + ended.stderr, end="")
    confirm("the trainer's image learns from the worker", ended.returncode == 0 and losses[-1] < losses[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--base", help="the base image, in place of the Dockerfile's")
    parser.add_argument("--no-build", action="store_true", help=f"check the {IMAGE} that exists")
    parser.add_argument(
        "--trainer", metavar="TORCH", help="also check the trainer's image, with this requirement"
    )
    arguments = parser.parse_args()
    if not shutil.which("buildah") or os.geteuid():
        sys.exit("Install buildah, and run this as root.")
    os.environ.setdefault("STORAGE_DRIVER", "vfs")
    os.environ.setdefault("BUILDAH_ISOLATION", "chroot")
    os.environ["STREAMPACK_TOKEN"] = secrets.token_hex(16)
    if not arguments.no_build:
        build(IMAGE, arguments.base)
        if arguments.trainer:
            build_trainer(arguments.base, arguments.trainer)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "data").mkdir()
        os.chown(folder / "data", 10001, 10001)

        def container_of(image):
            stack.callback(buildah, "rm", name := buildah("from", "--pull-never", image))
            return Container(name, folder / "data")

        container = container_of(IMAGE)
        check_contents(container)
        check_worker(container, folder)
        check_cases(container, folder)
        check_read_only(container, folder)
        confirm("nothing was written outside /tmp and /data", files_of_user(container) == ["/data"])
        if arguments.trainer:
            check_trainer(container, container_of(TRAINER_IMAGE), folder)


if __name__ == "__main__":
    main()
