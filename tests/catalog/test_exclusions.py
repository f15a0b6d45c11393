from streampack import PackedLoader
from tests.support import keys_of, make_config, write_lengths


def test_a_key_under_a_paths_name_is_left_out_of_that_path_alone(tmp_path):
    first, second = write_lengths(tmp_path / "web", [3, 3])
    write_lengths(tmp_path / "code", [5, 5])
    config = make_config([str(tmp_path / "web"), str(tmp_path / "code")], data={"exclude": [f"web/{first}"]})
    loader = PackedLoader(config)
    assert sorted(key.rpartition("/")[2] for key in keys_of(loader)) == [first, second, second]
    assert loader.stats.tokens == 3 + 5 + 5
