import pytest
import yaml

from streampack.cli.main import main
from streampack.report.report import make_report
from streampack.report.target import open_target

PHASES = [
    {"tokens": 4000, "weights": {"web": 1}},
    {"tokens": 6000, "weights": {"code": 3, "math": 1}, "max_input_seq_length": 128},
    {"tokens": 5000},
]


def report_of(config, world_size=1, state=None, **options):
    return make_report(open_target(config, world_size=world_size, state=state), **options)


def run_on(config, folder, capsys, *arguments, command="inspect", status=0):
    """All that a command prints for a config."""
    (path := folder / "run.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit) as stop:
        main([command, str(path), *map(str, arguments)])
    output = "".join(capsys.readouterr())
    assert stop.value.code == status, output
    return output
