"""DDP and FSDP2 under `torchrun`, on this machine's loopback."""

import socket
from pathlib import Path

import torch

from ranks import WAYS
from support import on_each_device, run_python


@on_each_device
def test_training_gives_the_losses_and_gradients_of_eager(device):
    ways = [way for way in WAYS if "ddp" in way or hasattr(torch.distributed.fsdp, "fully_shard")]
    count = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    where = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = Path(__file__).with_name("ranks.py")
    done = run_python(
        "-m",
        "torch.distributed.run",
        *where,
        script,
        device,
        *ways,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("matches eager") == len(ways) * count
