import itertools

import pytest

from streampack import pack_lengths, register_packer
from streampack.errors import ConfigError, PackingError
from streampack.packing import registry
from streampack.packing.pack import pack_buffered, pack_incrementally


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def backwards(lengths, capacity):
    return [[index] for index in reversed(range(len(lengths)))]


def test_a_packer_is_found_by_its_registered_name():
    assert register_packer("mine")(backwards) is backwards
    assert pack_lengths([1, 2], 4, "mine") == [[1], [0]]
    assert registry.packer_names()[-1] == "mine"


def test_a_packer_is_found_by_module_and_function():
    assert pack_lengths([1, 2], 4, f"{__name__}:backwards") == [[1], [0]]


def test_a_packer_is_found_by_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "packers-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: packers\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[streampack.packers]\ninstalled = {__name__}:backwards\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "installed" in registry.packer_names()
    assert pack_lengths([1, 2], 4, "installed") == [[1], [0]]


@pytest.mark.parametrize("name", ["no_such_module:pack", f"{__name__}:absent", "math:pi", "math:", backwards])
def test_a_packer_that_cannot_be_loaded_is_a_config_error(name):
    with pytest.raises(ConfigError, match=r"[Pp]acker"):
        registry.get_packer(name)


def test_a_name_is_never_taken_over_by_another_function():
    register_packer("mine")(backwards)
    register_packer("mine")(backwards)
    with pytest.raises(ConfigError, match=r"already .*backwards"):
        register_packer("mine")(lambda lengths, capacity: [])
    with pytest.raises(ConfigError, match="built-in"):
        register_packer("tight")
    with pytest.raises(ConfigError, match="needs a name"):
        register_packer(backwards)


def test_a_packer_gets_what_it_declares():
    calls = []

    @register_packer("mine")
    def mine(lengths, capacity, max_sequences_per_bin, seed, slack=0):
        calls.append((lengths, capacity, max_sequences_per_bin, seed, slack))
        return [range(len(lengths))]

    assert pack_lengths([1, 2], 4, "mine", 3, seed=7, slack=1, min_bin_count=2) == [[0], [1]]
    assert calls == [([1, 2], 4, 3, 7, 1)]
    with pytest.raises(ConfigError, match=r"'mine'.*Did you mean 'slack'"):
        pack_lengths([1, 2], 4, "mine", slak=1)


@pytest.mark.parametrize(
    "run",
    [
        lambda lengths: pack_lengths(lengths, 5, "faulty", 2),
        lambda lengths: pack_buffered(lengths, 5, "faulty", buffer_size=4, max_sequences_per_bin=2),
        lambda lengths: list(
            pack_incrementally(lengths, int, 5, "faulty", buffer_size=4, max_sequences_per_bin=2)
        ),
    ],
    ids=["all", "buffered", "incrementally"],
)
@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ([], "lost 4 of 4 samples"),
        ([[0], [1], [3]], "first index 2"),
        ([[0], [1], [2], [3, 1]], "repeated index 1"),
        ([[0, 1], [2, 3]], "holds 6 tokens, but capacity is 5"),
        ([[0], [1, 2, 3]], "3 samples in bin 1, but max_sequences_per_bin is 2"),
        ([[0], [1], [2], [-1]], "returned index -1"),
        ([[0], [1], [2], [4]], "returned index 4"),
        ([[0], [], [1], [2, 3]], "bin 1 empty"),
        ([[0.0], [1], [2], [3]], "integer indices"),
        (None, "integer indices"),
        (itertools.repeat([0]), "repeated index 0"),
    ],
)
def test_wrong_bins_are_an_error_that_names_the_packer(run, bins, message):
    register_packer("faulty")(lambda lengths, capacity: bins)
    with pytest.raises(PackingError, match=f"Packer 'faulty' .*{message}"):
        run([4, 2, 1, 1])
