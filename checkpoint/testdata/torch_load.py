"""Loads a checkpoint with PyTorch's HuggingFaceStorageReader, whole and in rows.

The arguments are the checkpoint's folder, a folder for the results, and a number
of ranks. The results are whole.safetensors, and rankN.safetensors for each rank.
"""

import datetime
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

folder, target, ranks = sys.argv[1], sys.argv[2], int(sys.argv[3])


def load(result, place, **options):
    reader = dcp.HuggingFaceStorageReader(folder)
    stored = reader.read_metadata().state_dict_metadata
    state = {name: place(torch.zeros(t.size, dtype=t.properties.dtype)) for name, t in stored.items()}
    dcp.load(state, storage_reader=reader, **options)
    local = {name: t.to_local() if isinstance(t, DTensor) else t for name, t in state.items()}
    save_file(local, os.path.join(target, result + ".safetensors"))


def run(rank):
    store = dist.FileStore(os.path.join(target, "rendezvous"), ranks)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    mesh = init_device_mesh("cpu", (ranks,))
    load(f"rank{rank}", lambda t: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) if t.dim() else t)
    dist.destroy_process_group()


# Forked ranks share one import of torch, which is most of the time taken.
processes = [multiprocessing.get_context("fork").Process(target=run, args=(r,)) for r in range(ranks)]
for p in processes:
    p.start()
for p in processes:
    p.join()
load("whole", lambda t: t, no_dist=True)
sys.exit(any(p.exitcode for p in processes))
