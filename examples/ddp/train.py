"""Fits a small network to a fixed function with DistributedDataParallel.

It saves to TOWLINE_CHECKPOINT_DIR as it goes, so a retry picks up where the last attempt stopped.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES = 16
BATCH = 64
SAVE_EVERY = 20


def say(line: str) -> None:
    """One write for each line, so that the workers' lines do not mix."""
    sys.stdout.write(line + "\n")


def batch(step: int, rank: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Drawn from the step and the rank, so a resumed run sees the data that it would have seen."""
    generator = torch.Generator().manual_seed(step * 4096 + rank)
    inputs = torch.randn(BATCH, FEATURES, generator=generator)
    targets = inputs[:, :8].sum(1, keepdim=True) + inputs[:, 8:].abs().mean(1, keepdim=True)
    return inputs.to(device), targets.to(device)


def save(state: dict[str, object], path: Path) -> None:
    """Renames a whole file into place, so a kill never leaves half a checkpoint."""
    draft = path.with_suffix(".tmp")
    torch.save(state, draft)
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=int(os.environ.get("STEPS", "400")))
    steps: int = parser.parse_args().steps

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    say(f"rank {rank} of {dist.get_world_size()} has pid {os.getpid()}")

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    checkpoint = Path(os.environ["TOWLINE_CHECKPOINT_DIR"]) / "latest.pt"
    # Only rank 0 saves, and on several machines only its folder has the file, so it tells the others.
    shared = [torch.load(checkpoint, map_location="cpu") if rank == 0 and checkpoint.exists() else None]
    dist.broadcast_object_list(shared)
    done = 0
    if state := shared[0]:
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        if rank == 0:
            say(f"resumed from step {done}")

    model = DistributedDataParallel(network)
    for step in range(done + 1, steps + 1):
        inputs, targets = batch(step, rank, device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if rank == 0 and (step == 1 or step % SAVE_EVERY == 0):
            save({"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
            say(f"step {step} loss {loss.item():.4f}")

    if rank == 0:
        torch.save(network.state_dict(), Path(os.environ["TOWLINE_OUTPUT_DIR"]) / "model.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
