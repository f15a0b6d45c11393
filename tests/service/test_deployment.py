"""The files in docker/ agree with each other and with the command. docker/check_image.py runs the image."""

import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
import yaml

from streampack import PackedLoader, load_config
from streampack.cli.main import app
from tests.service.workers import remote

DOCKER = Path(__file__).parents[2] / "docker"


def parse_serve(words):
    assert words[:2] == ["streampack", "serve"]
    return typer.main.get_command(app).commands["serve"].make_context("serve", words[2:]).params


def run_script(name, *arguments, **options):
    return subprocess.run(
        [sys.executable, DOCKER / name, *arguments], text=True, capture_output=True, **options
    )


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
def test_the_compose_file_is_valid_and_its_trainer_sees_only_the_workers():
    command = ["docker-compose", "-f", DOCKER / "compose.yaml", "config", "--format", "json"]
    assert b"set STREAMPACK_TOKEN" in subprocess.run(command, capture_output=True).stderr
    services = json.loads(subprocess.check_output(command, env=os.environ | {"STREAMPACK_TOKEN": "x"}))
    services = services["services"]
    hosts = {urlsplit(url).hostname for url in load_config(DOCKER / "demo.yaml").service.urls}
    assert hosts == set(services["trainer"]["depends_on"]) == {"worker-a", "worker-b"}
    assert [volume["target"] for volume in services["trainer"]["volumes"]] == ["/etc/streampack/config.yaml"]
    stages = (DOCKER / "Dockerfile").read_text()
    assert all(f" AS {service['build']['target']}\n" in stages for service in services.values())


def test_the_manifest_fits_the_command():
    objects = {each["kind"]: each for each in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())}
    pod = objects["StatefulSet"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = parse_serve(container["args"])
    assert (
        flags["port"]
        == container["ports"][0]["containerPort"]
        == objects["Service"]["spec"]["ports"][0]["port"]
    )
    assert flags["drain_timeout"] < pod["terminationGracePeriodSeconds"]
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert {os.path.dirname(flags["config"]), os.path.dirname(flags["token_file"]), "/tmp"} == mounts
    assert load_config(yaml.safe_load(objects["ConfigMap"]["data"]["config.yaml"])).data.sources


def test_the_image_installs_what_serving_needs_and_no_torch():
    lines = run_script("requirements.py", "serve", cwd=DOCKER.parent, check=True).stdout.split()
    names = {line.partition(">")[0] for line in lines}
    assert {"numba", "aiohttp", "prometheus-client"} <= names
    assert not {"torch", "tensordict", "webdataset"} & names


def test_the_health_check_tells_a_worker_from_none(worker):
    assert run_script("healthcheck.py", str(worker.address[1])).returncode == 0
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert run_script("healthcheck.py", str(closed.getsockname()[1])).returncode == 1


def test_the_compose_files_trainer_runs_an_epoch(plain_config, worker, tmp_path, monkeypatch, capsys):
    config = remote(plain_config, worker) | {"loader": {"batch_size": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys, "argv", ["train.py", str(tmp_path / "config.json")])
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "16")
    runpy.run_path(str(DOCKER / "train.py"))
    tokens = sum(batch.num_tokens for batch in PackedLoader(config))
    assert f"\n{tokens:,} tokens; a worker was set aside 0 times" in capsys.readouterr().out


def test_the_extra_that_an_install_hint_names_brings_the_missing_module():
    source = "".join(path.read_text() for path in DOCKER.parent.glob("streampack/**/*.py"))
    hints = set(re.findall(r'require\("(\w+)[\w.]*", "(\w+)"\)', source))
    assert ("transformers", "images") in hints
    for extra in {extra for _, extra in hints}:
        lines = run_script("requirements.py", extra, cwd=DOCKER.parent, check=True).stdout.split()
        modules = {"pillow": "PIL", "megatron_core": "megatron"}
        names = {
            modules.get(name, name) for name in (line.partition(">")[0].replace("-", "_") for line in lines)
        }
        assert {module for module, named in hints if named == extra} <= names
        assert not any(name.startswith("streampack") for name in names)
