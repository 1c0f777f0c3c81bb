import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_every_kernel_compiles_for_ampere_and_hopper_within_their_shared_memory():
    pytest.importorskip("triton")
    from cov_kernels import gpu

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_gpus.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert {each["kernel"] for each in compiled} == set(re.findall(r"def (\w+_kernel)\(", source))
    assert [each for each in compiled if each["spare_shared_memory"] < 0] == []
