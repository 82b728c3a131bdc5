"""A decorated model under DDP and `fully_shard`, in two processes over gloo. One launch covers all cases."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

GRAPHS = {"before": (1, 3), "after": (1, 3), "blocks": (1, 2), "both": (1, 3), "specialized": (2, 4)}


@pytest.mark.skipif(not torch.distributed.is_available() or sys.platform != "linux", reason="needs gloo and fork")
def test_ranks_agree_with_eager_although_one_traces_more_often(tmp_path):
    command = [sys.executable, Path(__file__).with_name("distributed_training.py"), (tmp_path / "rendezvous").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert {line for line in done.stdout.splitlines() if not line.startswith("[Gloo]")} == {
        f"{wrapper} {way}: rank {rank} ran {count} graphs"
        for wrapper in ("DistributedDataParallel", "sharded", "sharded_at_root")
        for way, counts in GRAPHS.items()
        for rank, count in enumerate(counts)
    }
    assert "FSDPBlock: its call exchanges weights or gradients with other ranks" in done.stderr
