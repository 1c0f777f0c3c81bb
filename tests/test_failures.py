"""Damaged files, a missing hub, a full disk and oversized pictures: one clear line, and nothing half-written."""

import http.server
import io
import os
import pickle
import shutil
import socket
import struct
import subprocess
import sys
import threading
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cov_engine import Decoder, load_image
from cov_engine.cli import main
from cov_engine.files import replacing
from cov_engine.lvm.checkpoint import Checkpoint
from cov_engine.parts import BUNDLED
from cov_engine.preprocess import Preprocess
from cov_engine.source import Source

from .helpers import photo
from .tiny_diffusion import edit_json

IMPATIENT = "import runpy, time; time.sleep = lambda _: None; runpy.run_module('cov_engine', run_name='__main__')"


@pytest.fixture
def predict(tmp_path, capsys):
    """Runs `predict`, which must fail, and returns its one line."""
    photo().save(tmp_path / "photo.png")

    def run(*arguments):
        assert main(["predict", str(tmp_path / "photo.png"), "--out", str(tmp_path / "out"), *map(str, arguments)]) == 2
        assert not list(tmp_path.glob("out/*"))
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(BUNDLED, tmp_path / "model")


@pytest.mark.parametrize(
    "name",
    [
        "lvm/model.safetensors",
        "diffusion/vqvae/diffusion_pytorch_model.safetensors",
        "tasks/edge/adapter_model.safetensors",
    ],
)
def test_a_truncated_file_is_named(predict, model, name):
    (model / name).write_bytes((model / name).read_bytes()[:-999])
    assert str((model / name).parent) in predict("--model", model, "--task", "edge")


def test_a_pickle_that_would_run_code_is_refused(predict, model, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for folder, stored, pickled in (
        ("diffusion/vqvae", "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
        ("lvm", "model.safetensors", "pytorch_model.bin"),
    ):
        (model / folder / stored).rename(tmp_path / stored)
        torch.save({"weight": Runs()}, model / folder / pickled, pickle_module=pickle)
        command = [
            "predict",
            str(tmp_path / "photo.png"),
            "--model",
            str(model),
            "--task",
            "edge",
            "--out",
            str(tmp_path / "o"),
        ]
        assert main(command) == 2
        (tmp_path / stored).rename(model / folder / stored)
    assert not (tmp_path / "ran").exists()


def test_an_adapter_for_another_base_of_the_same_shape_is_refused(predict, model):
    edit_json(model / "tasks/edge/task.json", base=Checkpoint(Source(model / "lvm")).fingerprint())
    weights = load_file(model / "lvm/model.safetensors")
    save_file({name: each.bfloat16() for name, each in weights.items()}, model / "lvm/model.safetensors")
    Decoder.from_pretrained(model / "lvm", model / "tasks/edge")  # Another precision is the same model.
    save_file(
        {name: each + 0.02 * torch.randn_like(each) for name, each in weights.items()}, model / "lvm/model.safetensors"
    )
    assert "was tuned for another base model" in predict("--model", model, "--task", "edge")


@pytest.mark.parametrize("hub", ["has no such name", "cannot be reached"])
def test_a_hub_that_fails(tmp_path, hub):
    class Missing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Missing) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # Ours, and not listening.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port if hub == "has no such name" else deaf.getsockname()[1]
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        command = ["export", "--model", "gone/model", "--parts", "decoder", "--out", tmp_path / "out"]
        done = subprocess.run(
            [sys.executable, "-c", IMPATIENT, *command], env=os.environ | settings, capture_output=True, text=True
        )
        server.shutdown()
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "gone/model" in line, list(tmp_path.glob("*out*"))) == (2, True, [])
    assert ("nor a hub repository" if hub == "has no such name" else hub) in line


def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path, monkeypatch):
    (path := tmp_path / "shard").write_text("old")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(OSError, match=r"cannot write .*shard: the disk is full"), replacing(path) as partial:
        partial.write_text("half")
        raise RuntimeError("unexpected pos 64 vs 0")  # As torch.save words it.
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_written_weights_are_as_readable_as_any_new_file(tmp_path):
    with replacing(tmp_path / "weights") as partial:
        save_file({"a": torch.ones(1)}, partial)
    (tmp_path / "plain").touch()
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "plain").stat().st_mode


def claiming(width, height):
    """A PNG whose header gives this size, over the pixels of a small one."""
    photo().save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_a_picture_past_the_limit_is_refused_before_its_pixels_are_read():
    with pytest.raises(ValueError, match=r"over the limit of 268 megapixels \(16385x16384\)"):
        load_image(claiming(16385, 16384))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_AS")
def test_bad_pictures_are_refused_under_a_memory_cap(tmp_path):
    for name, data in {"huge": claiming(60000, 60000), "hollow": claiming(16000, 16000), "text": b"0" * 10**7}.items():
        (tmp_path / name).write_bytes(data)
    code = """
import pathlib, psutil, resource, sys
from cov_engine import load_image
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8,) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        load_image(path)
    except ValueError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.count("cannot read") == 3


def test_a_200_megapixel_phone_photo_is_read():
    Image.new("L", (16320, 12240), 77).save(file := io.BytesIO(), "JPEG")
    image, limit = load_image(file.getvalue()), Image.MAX_IMAGE_PIXELS
    assert (image.size, image.getpixel((16000, 12000)), limit < 10**8) == ((16320, 12240), (77, 77, 77), True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_large_jpeg_has_pillows_pixels_and_its_rotation(progressive, monkeypatch):
    exif, picture = Image.Exif(), Image.radial_gradient("L").crop((0, 0, 200, 150)).resize((10000, 9000), 0)
    exif[0x0112] = 6
    picture.save(file := io.BytesIO(), "JPEG", exif=exif, progressive=progressive, comment="a note")
    found = load_image(file.getvalue()).getchannel(0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert np.array_equal(found, np.rot90(Image.open(file), -1))


def test_a_jpeg_past_the_limit_or_cut_short_in_its_header_is_refused():
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG")
    huge = file.getvalue().replace(b"\x08\0\x08\0\x08\x01", b"\x08" + struct.pack(">HH", 50000, 60000) + b"\x01")
    with pytest.raises(ValueError, match=r"over the limit of 268 megapixels \(60000x50000\)"):
        load_image(huge)
    for length in range(3, huge.index(b"\xff\xda")):
        with pytest.raises(ValueError, match="cannot read"):
            load_image(huge[:length])


def test_a_thin_strip_is_cropped_before_it_is_enlarged():
    strip = Image.new("RGB", (3, 300001), "red")
    strip.paste("blue", (0, 149999, 3, 150002))
    assert np.array_equal(Preprocess((256, 256), crop=True).resize(strip), Image.new("RGB", (256, 256), "blue"))
