"""An environment for each pre-training peer, since their requirements clash with ours and with each other's.

Each one also sees this environment's packages, after its own. So all contenders run on one torch and one
numpy, and no other torch is downloaded.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple


class Peer(NamedTuple):
    script: str  # in this package
    package: str
    requirements: str = ""  # its own list is not followed, since that could bring another torch


PEERS = {
    "megatron-core": Peer("megatron_core", "megatron-core==0.16.1"),
    "OLMo-core": Peer(
        "olmo",
        "ai2-olmo-core==3.0.0",
        "cached-path filelock<4 dataclass-extensions importlib_resources bettermap pandas safetensors rich",
    ),
    "litData": Peer("lit", "litdata==0.2.76", "lightning-utilities boto3 requests tifffile obstore"),
}
_READY = "ready"


def folder_of(name):
    root = os.environ.get("STREAMPACK_PEERS") or Path.home() / ".cache" / "streampack-peers"
    return Path(root, name.lower())


def python_of(name):
    """None until the environment has been made."""
    marker = folder_of(name) / _READY
    is_ready = marker.exists() and marker.read_text() == PEERS[name].package
    return folder_of(name) / "bin" / "python" if is_ready else None


def make(name):
    folder, peer = folder_of(name), PEERS[name]
    venv.create(folder, clear=True, symlinks=True)
    own = sysconfig.get_path("purelib", vars={"base": folder})
    Path(own, "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    install = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--quiet"]
    if peer.requirements:
        subprocess.run([*install, "--no-warn-conflicts", *peer.requirements.split()], check=True)
    subprocess.run([*install, "--no-deps", peer.package], check=True)
    (folder / _READY).write_text(peer.package)
