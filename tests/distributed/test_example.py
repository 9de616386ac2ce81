import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_the_torchrun_example_learns():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "examples/vocabulary_parallel.py",
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output.splitlines()[-1].endswith("accuracy 100%")
