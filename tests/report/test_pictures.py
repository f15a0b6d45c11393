"""A report counts pictures, and shows those of the samples that it shows."""

import base64
import json
import re

import pytest

from streampack import PackedLoader, ShardWriter
from streampack.media.pictures.opening import decode_picture
from streampack.report.page import render_page
from streampack.report.report import make_report
from streampack.report.target import open_target
from streampack.report.text import render_text
from tests.media.pictures.processors import encoded, noise
from tests.media.pictures.records import INFO, picture_record
from tests.support import make_config

SCRIPT = b'"><script>alert(1)</script>'


@pytest.fixture
def folder(tmp_path):
    record = picture_record(14, [(1, 5), (9, 13)]) | {"pictures": [[1, 5, 3, 5], [9, 13, 900, 30]]}
    record["picture.1.png"] = encoded(noise(30, 900), orientation=6) + SCRIPT
    with ShardWriter(tmp_path, processor=INFO) as writer:
        writer.write_all([record, picture_record(4), picture_record(6, [(0, 4)])])
    return tmp_path


def test_the_counts_follow_the_selection(folder):
    report = make_report(open_target(make_config(folder)))
    assert "3 in 2 samples, up to 2 in one; they take 50.0% of the tokens" in str(render_text(report))
    report = make_report(open_target(make_config([{"path": folder, "where": "length < 9"}])))
    expected = {"pictures": 1, "samples": 1, "tokens": 4, "most": 1, "lost": 0, "family": "llava"}
    assert report.as_json()["dataset"]["pictures"] == expected


@pytest.mark.parametrize(("policy", "lost"), [("split", 0), ("truncate", 1), ("drop", 2)])
def test_the_pictures_that_are_cut_off_are_counted(folder, policy, lost):
    report = make_report(open_target(make_config(folder, 8, packing={"overlong": policy})))
    assert report.dataset.media["pictures"].lost == lost
    assert bool(re.search(f"and {lost} pictures? lost", str(render_text(report)))) == bool(lost)


def test_the_page_has_upright_copies_and_no_byte_of_the_files(folder):
    report = make_report(open_target(make_config(folder)), keys=["1-000000001"])
    assert (
        str(report.samples[0])
        == "1<picture 1: 5 x 3, 4 tokens>[[6 7 8 9]]<picture 2: 30 x 900, 4 tokens>[[14]]"
    )
    assert json.loads(json.dumps(report.as_json()))["samples"][0]["stretches"][1]["width"] == 5
    page = render_page(report)
    copies = list(
        map(base64.b64decode, re.findall(r'<img alt="" src="data:image/jpeg;base64,([^"]*)">', page))
    )
    assert [decode_picture(copy).size for copy in copies] == [(5, 3), (13, 384)]
    assert "<script" not in page and "<picture" not in page and SCRIPT not in copies[1]


def test_a_piece_shows_only_its_own_pictures(folder):
    config = make_config(folder, 8, packing={"overlong": "split"}, loader={"batch_size": 8})
    report = make_report(open_target(config), step=0, show=9)
    pieces = {sample.start > 0: str(sample) for sample in report.samples if sample.key == "1-000000001"}
    assert [re.findall(r"picture \d", pieces[is_later]) for is_later in (False, True)] == [
        ["picture 1"],
        ["picture 2"],
    ]


def test_the_cap_on_pictures_is_kept_and_named_as_the_limit(tmp_path):
    with ShardWriter(tmp_path, processor=INFO) as writer:
        writer.write_all(picture_record(8, [(0, 4)]) for _ in range(24))
    config = make_config(tmp_path, packing={"max_images_per_bin": 2})
    report = make_report(open_target(config))
    assert report.epoch.steps == len(PackedLoader(config)) == 12
    assert report.epoch.limited_by == "picture cap" and "max_images_per_bin" in str(render_text(report))
    assert report.as_json()["settings"]["picture_cap"] == 2 and "picture cap 2," in str(render_text(report))
