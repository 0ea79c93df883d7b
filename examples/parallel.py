"""Fine-tune a language model on packed documents under FSDP2, with each pack on one rank or split across several.

Start it with `torchrun --standalone --nproc-per-node 2 examples/parallel.py --split 2`.
"""

import argparse
import contextlib
import itertools
import os
import random
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from finetune import Batch, collate, docstrings, fill_packs, mean_loss, tokenize
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training import Training, make_parser, parse, positive
from transformers import GradientCheckpointingLayer

import packattn


class ShardedTraining(Training):
    def shard(self) -> None:
        """Weights are sharded over all ranks, split or not. FSDP's hooks run between graphs, so each layer is one."""
        mesh = init_device_mesh(self.args.device, (dist.get_world_size(),))
        for layer in [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]:
            layer.compile(fullgraph=True, backend=self.args.backend)
            fully_shard(layer, mesh=mesh)
        self.compiled = fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.args.learning_rate, fused=True)

    def save(self) -> None:
        weights = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            self.model.save_pretrained(self.args.save, state_dict=weights)
            self.tokenizer.save_pretrained(self.args.save)


def mean_over_ranks(value: torch.Tensor) -> torch.Tensor:
    value = value.detach() / dist.get_world_size()
    dist.all_reduce(value)
    return value


def train(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    groups = dist.get_world_size() // args.split
    mesh = init_device_mesh(args.device, (groups, args.split), mesh_dim_names=("data", "split"))
    run = ShardedTraining(parser, args)

    texts = docstrings()
    random.Random(0).shuffle(texts)
    stream = fill_packs(tokenize(texts, run.tokenizer, args.tokens), args.tokens)
    packs = itertools.islice(stream, 1 + args.steps * groups)
    held_out, *training = (collate(pack, args.tokens, run.model.device) for pack in packs)
    if not training:
        parser.error(f"the documents do not fill two packs of {args.tokens} tokens: lower --tokens")

    def own_part(batch: Batch) -> dict[str, Any]:
        return packattn.split_batch(batch, mesh["split"]) if args.split > 1 else batch | {"use_cache": False}

    def held_out_loss() -> torch.Tensor:
        with torch.no_grad(), run.autocast, torch.compiler.set_stance("force_eager"):
            loss = run.model.eval()(**own_part(held_out)).loss
        # With no backward to do so, the weights outside the layers would stay gathered.
        run.model.reshard()
        return mean_over_ranks(loss)

    with run.autocast:
        whole = mean_loss(run.model, [held_out])
    run.shard()
    before = held_out_loss()
    print(f"Held-out loss: {whole:.4f} in one process, {before:.4f} on {dist.get_world_size()} ranks")

    # The ranks that split a pack all take the same one.
    batches = itertools.islice(itertools.cycle(training), mesh.get_local_rank("data"), None, groups)
    for step, batch in zip(range(1, args.steps + 1), batches, strict=False):
        start = time.perf_counter()
        # Every labelled token weighs the same, whichever pack it is in.
        labelled = mean_over_ranks((batch["labels"][:, 1:] != -100).sum())
        loss = run.forward(**own_part(batch | {"num_items_in_batch": labelled})).loss
        run.update(loss)
        print(f"step {step:3}  loss {mean_over_ranks(loss):.4f}  {time.perf_counter() - start:.2f} s", flush=True)

    print(f"Held-out loss: {before:.4f} before, {held_out_loss():.4f} after")
    run.finish()


def main() -> None:
    parser = make_parser(__doc__, steps=20, learning_rate=1e-4)
    parser.add_argument("--tokens", type=positive, default=4096 if torch.cuda.is_available() else 512, help="in a pack")
    parser.add_argument("--split", type=positive, default=1, help="how many ranks share each pack")
    args = parse(parser, None)
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 examples/parallel.py")
    if int(os.environ["WORLD_SIZE"]) % args.split or args.tokens < 2:
        parser.error("--split must divide the number of ranks, and --tokens must be at least 2")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    with contextlib.redirect_stdout(None if dist.get_rank() else sys.stdout):
        train(parser, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
