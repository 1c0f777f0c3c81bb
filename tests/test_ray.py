"""The commands on a real Ray cluster, on loopback and with usage reporting off, against their local runs."""

import json
import os
import secrets
import subprocess
import sys
import time

import psutil
import pytest
import torch

from cov_engine.cli import main
from cov_engine.cluster import Cluster, _share_out
from cov_engine.training.shards import item_names, read_shards

from .helpers import darken, photo

ray = pytest.importorskip("ray")

COUNT = 13


@pytest.fixture(scope="module")
def address():
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this keeps Ray to loopback.
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # Or Ray would leave one in the home folder.
        head = {"num_cpus": 2, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 200_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=head | {"include_dashboard": False})
        yield cluster.address
        cluster.shutdown()


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    for side in ("sources", "targets"):
        (tmp_path / side).mkdir()
    for index in range(COUNT):
        target = photo(("chelsea", "coffee", "astronaut")[index % 3]).rotate(9 * index)
        target.save(tmp_path / "targets" / f"{index}.png")
        darken(target).save(tmp_path / "sources" / f"{index}.png")
    (tmp_path / "sources" / "3.png").write_bytes(b"no picture")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As each worker has. The number of threads changes how a norm's sums round.
    yield tmp_path
    torch.set_num_threads(threads)


def start(address, *arguments):
    command = [sys.executable, "-m", "cov_engine", *arguments, "--ray", address, "--workers", "2"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_predict_survives_a_killed_worker_with_nothing_lost_or_doubled(address, pairs):
    arguments = ["predict", "sources", "--task", "low_light", "--chains", "--batch-size", "1", "--window", "1"]
    assert main([*arguments, "--out", "local"]) == 1
    run = start(address, *arguments, "--out", "spread")
    while run.poll() is None and not list(pairs.glob("spread/*.chain.png")):
        time.sleep(0.01)
    workers = [each for each in psutil.Process().children(recursive=True) if "_Worker" in "".join(each.cmdline()[:1])]
    workers[0].kill()
    assert len(list(pairs.glob("spread/*.chain.png"))) < COUNT - 1
    output, errors = run.communicate(timeout=200)
    assert (run.returncode, output) == (1, f"Wrote {COUNT - 1} of {COUNT} answers to spread\n"), errors
    assert "skipped sources/3.png: cannot read" in errors
    assert contents(pairs / "spread") == contents(pairs / "local")


def test_prepare_and_eval_equal_their_local_runs(address, pairs, pipe, capsys):
    arguments = ["prepare", ".", "--task", "low_light", "--steps", "2", "--crops", "16", "--intermediates", "1"]
    run = start(address, *arguments, "--out", "spread")
    assert main([*arguments, "--out", "local"]) == run.wait(200) == 0, run.stderr.read()
    spread, local = (read_shards([pairs / name], pipe.tokenizer) for name in ("spread", "local"))
    assert spread[0] == local[0]
    assert torch.equal(spread[1], local[1])
    assert [len(item_names(path)) for path in sorted(pairs.glob("spread/shard-*"))] == [4, 3, 4, 1]

    arguments = ["eval", ".", "--task", "low_light", "--batch-size", "4", "--json"]
    run, _ = start(address, *arguments), capsys.readouterr()
    assert main(arguments) == 0
    assert json.loads(run.communicate(timeout=200)[0]) == json.loads(capsys.readouterr().out)


def test_a_workers_error_is_one_line(address, pairs):
    run = start(address, "predict", "sources", "--task", "nothing", "--out", "spread")
    assert (
        run.communicate(timeout=200)[1].splitlines()[-1].startswith("cov-engine predict: task='nothing' is not one of")
    )
    assert run.returncode == 2


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        (Cluster("a"), (6, {"num_cpus": 4, "num_gpus": 1})),
        (Cluster("a", device="cpu"), (3, {"num_cpus": 8, "num_gpus": 0})),
        (Cluster("a", 5, "cpu"), (5, {"num_cpus": 4, "num_gpus": 0})),
    ],
)
def test_workers_are_shared_out_among_the_machines(cluster, expected):
    nodes = [{"CPU": 16, "GPU": 4}, {"CPU": 32, "GPU": 2}, {"CPU": 8}, {}]
    assert _share_out(cluster, nodes) == expected
    with pytest.raises(ValueError, match="from 1 to 6, not 7"):
        _share_out(Cluster("a", 7), nodes)
