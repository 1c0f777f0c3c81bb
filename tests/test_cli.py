import json

import numpy as np
import pytest
from PIL import Image

from cov_engine.cli import main

from .helpers import darken, photo, pixels


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    darken(photo()).save(tmp_path / "in" / "a.png")
    darken(photo("coffee", (50, 70))).save(tmp_path / "in" / "a.JPG")
    darken(photo()).save(tmp_path / "in" / "sub" / "b.webp")
    return tmp_path / "in"


def test_demo(tmp_path, capsys):
    assert run("demo", "--out", tmp_path, "--device", "cpu") == 0
    assert "on the cpu backend" in capsys.readouterr().out
    query, *_, answer = np.split(pixels(Image.open(tmp_path / "chain.png")), 4, axis=1)
    assert answer.mean() > 3 * query.mean()
    assert Image.open(tmp_path / "tasks.png").height == 7 * 128


def test_predict_keeps_names_apart_and_goes_on_past_a_bad_file(photos, pipe, capsys):
    (photos / "broken.png").write_text("no")
    (photos / "._a.png").write_text("macOS's metadata")
    out = photos / "answers"
    for _ in range(2):  # The first run's answers are not the second's inputs.
        assert run("predict", photos, "--task", "low_light", "--chains", "--out", out, "--device", "cpu") == 1
    written = {path.relative_to(out).as_posix() for path in out.rglob("*.*")}
    assert written == {"a.png.png", "a.JPG.png", "sub/b.png", "a.chain.png.png", "a.chain.JPG.png", "sub/b.chain.png"}
    assert np.array_equal(Image.open(out / "a.JPG.png"), pipe(photos / "a.JPG", "low_light").image)
    assert "broken.png: it is not an image" in capsys.readouterr().err


def test_no_output_replaces_an_input(photos, capsys):
    before = (photos / "a.png").read_bytes()
    assert run("predict", photos / "a.png", "--task", "low_light", "--out", photos) == 2
    assert run("chain", photos / "a.png", photos / "a.JPG", "--out", photos / "a.png") == 2
    assert capsys.readouterr().err.count("would replace an input") == 2
    assert (photos / "a.png").read_bytes() == before


def test_chain_writes_a_strip_and_a_gif(photos, tmp_path):
    assert (
        run("chain", photos / "a.png", photos / "a.JPG", "--intermediates", 3, "--steps", 5, "--out", tmp_path / "c")
        == 0
    )
    assert Image.open(tmp_path / "c" / "chain.png").size == (5 * 128, 128)
    assert Image.open(tmp_path / "c" / "chain.gif").n_frames == 5


def test_doctor_says_what_auto_picks_and_why(capsys):
    assert run("doctor", "--device", "cpu", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["auto"] == "cpu"
    assert "NVIDIA" in report["backends"]["triton"]["reason"]
    assert run("doctor", "--device", "cpu") == 0
    assert "auto picks cpu" in capsys.readouterr().out


def test_an_error_is_one_line(tmp_path, capsys):
    assert run("predict", tmp_path / "absent.png", "--task", "edge", "--out", tmp_path / "out") == 2
    assert capsys.readouterr().err == f"cov-engine predict: there is no file or folder {tmp_path / 'absent.png'}\n"
    assert not (tmp_path / "out").exists()
