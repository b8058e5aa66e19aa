"""Saves tensors with PyTorch's HuggingFaceStorageWriter, on four ranks.

The first argument is a safetensors file with the tensors, and the second a
folder, which gets a subfolder for each way of saving them.
"""

import datetime
import multiprocessing
import os
import sys

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

RANKS = 4
source, target = sys.argv[1:]


def save(name, state, no_dist=False, **options):
    options.setdefault("save_distributed", True)
    writer = dcp.HuggingFaceStorageWriter(os.path.join(target, name), **options)
    dcp.save(state, storage_writer=writer, no_dist=no_dist)


def run(rank):
    store = dist.FileStore(os.path.join(target, "rendezvous"), RANKS)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    line, square = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
    whole = load_file(source)

    def cut(name, mesh, *placements):
        return distribute_tensor(whole[name], mesh, placements, src_data_rank=None)

    rows = {name: cut(name, line, Shard(0)) for name in whole if name.startswith("rows.")}
    rows |= {"flat": cut("flat", line, Shard(1)), "copied": cut("copied", line, Replicate()), "step": whole["step"]}
    files = {name: 1 + i % 3 for i, name in enumerate(sorted(rows))}

    save("rows", rows)
    save("mapped", rows, fqn_to_index_mapping=files)
    # PyTorch cannot consolidate integers.
    save("consolidated", {name: t for name, t in rows.items() if t.is_floating_point()}, enable_consolidation=True)
    save("columns", rows | {"wide": cut("wide", line, Shard(1)), "grid": cut("grid", square, Shard(0), Shard(1))})
    # Of two replicas only one writes, so some ranks leave no file.
    save("replicas", {"rows.even": cut("rows.even", square, Shard(0), Replicate())})
    save("idle first rank", {name: whole[name] for name in ("copied", "step") if rank > 0})
    if rank == 0:
        save("one rank", whole, no_dist=True)
        save("undistributed", whole, no_dist=True, save_distributed=False)
        save("undistributed and mapped", {name: whole[name] for name in rows}, no_dist=True,
             save_distributed=False, fqn_to_index_mapping=files)
    dist.destroy_process_group()


# Forked ranks share one import of torch, which is most of the time taken.
ranks = [multiprocessing.get_context("fork").Process(target=run, args=(r,)) for r in range(RANKS)]
for p in ranks:
    p.start()
for p in ranks:
    p.join()
sys.exit(any(p.exitcode for p in ranks))
