import io
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from .helpers import darken, photo, psnr

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_web_service_answers_and_names_bad_requests():
    testclient, service = pytest.importorskip("fastapi.testclient"), runpy.run_path(EXAMPLES / "web_service.py")
    darken(photo()).save(dark := io.BytesIO(), "PNG")
    with testclient.TestClient(service["app"]) as client:
        assert psnr(Image.open(io.BytesIO(client.post("/low_light", content=dark.getvalue()).content)), photo()) > 19
        assert "is not an image" in client.post("/low_light", content=str(EXAMPLES)).json()["detail"]
        assert client.post("/nothing", content=dark.getvalue()).status_code == 422
        assert client.post("/edge", content=np.zeros(service["MOST_BYTES"] + 1, "u1").tobytes()).status_code == 413


@pytest.mark.parametrize(("name", "shown"), [("latency", "tokens a pass"), ("trace_call", "tokenizer decode")])
def test_a_script_runs(name, shown, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / f"{name}.py")
    assert shown in capsys.readouterr().out
