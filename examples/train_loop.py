"""A plain torch training loop that takes its settings from hwcfg.plan().

    python examples/train_loop.py [CONFIG]
    torchrun --nproc-per-node 2 examples/train_loop.py [CONFIG]
    srun -n 2 python examples/train_loop.py [CONFIG]
    mpirun -n 2 python examples/train_loop.py [CONFIG]

It trains a randomly initialised model to count. The global batch is the same for any number of
ranks, so all these commands print the same losses.
"""

import argparse
import contextlib
import gc
import os
from typing import Any

import torch
import torch.distributed as dist
import transformers

import hwcfg

TINY_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 128,
}
AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def distribute(model: Any, plan: hwcfg.Plan, device: Any) -> Any:
    if plan.world_size == 1:
        return model.to(device)
    os.environ.update(hwcfg.launch().torch_environ())  # torch needs these under srun and mpirun
    dist.init_process_group("nccl" if plan.device == "cuda" else "gloo")
    if not plan.zero:
        return torch.nn.parallel.DistributedDataParallel(model.to(device))

    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(plan.device, (plan.world_size,))
    policy = MixedPrecisionPolicy(param_dtype=AUTOCAST_TYPES.get(plan.precision))
    layers = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
    # The plan assumes these FSDP units: each layer, and the embedding and head if untied.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    untied = [] if embedding.weight is head.weight else [embedding, head]
    for module in (*layers, *untied, model):
        # The backward pass starts with the head and the root, so they are not resharded.
        reshard = plan.zero == 3 and module not in (head, model)
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    return model


def main() -> None:
    binding = hwcfg.bind()
    parser = argparse.ArgumentParser(description="Train with the settings of hwcfg.plan().")
    parser.add_argument(
        "config", nargs="?", help="a config.json or its folder (default: a tiny Llama)"
    )
    parser.add_argument("--seq-len", type=int, default=32)
    parser.add_argument("--global-batch-tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--micro-batch", type=int, help="use this micro batch size")
    parser.add_argument("--zero", type=int, help="use this ZeRO sharding stage")
    args = parser.parse_args()

    if args.config:
        config = transformers.AutoConfig.from_pretrained(args.config, local_files_only=True)
    else:
        config = transformers.LlamaConfig(**TINY_LLAMA)
    plan = hwcfg.plan(
        config,
        seq_len=args.seq_len,
        global_batch_tokens=args.global_batch_tokens,
        attention_mask=False,  # no sequence is padded
        micro_batch=args.micro_batch,
        zero=args.zero,
    )
    launch = hwcfg.launch()
    if launch.rank == 0:
        print(binding.reason, *plan.reasons, sep="\n")
    if not plan.fits:
        raise SystemExit("the model does not fit")

    device = torch.device(launch.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(plan.num_threads)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config,
        dtype=torch.bfloat16 if plan.precision == "bf16-true" else torch.float32,
        attn_implementation=plan.attn_implementation,
    )
    if plan.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = distribute(model, plan, device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=plan.precision == "16-mixed")
    autocast_type = AUTOCAST_TYPES.get(plan.precision)

    sequences = args.steps * args.global_batch_tokens // args.seq_len
    starts = torch.randint(config.vocab_size, (sequences, 1), generator=torch.manual_seed(1))
    data = (starts + torch.arange(args.seq_len)) % config.vocab_size
    loader = torch.utils.data.DataLoader(
        data[launch.rank :: plan.world_size],
        batch_size=plan.micro_batch,
        num_workers=plan.dataloader_workers,
        pin_memory=plan.device == "cuda",
    )

    step_loss = torch.zeros((), device=device)
    for micro_step, batch in enumerate(loader, start=1):
        is_last_micro_step = micro_step % plan.grad_accum == 0
        # FSDP2 has no no_sync(). It reduces after every backward, which keeps gradients sharded.
        skip_sync = not is_last_micro_step and hasattr(model, "no_sync")
        with model.no_sync() if skip_sync else contextlib.nullcontext():
            tokens = batch.to(device, non_blocking=True)
            with torch.autocast(device.type, autocast_type, enabled=autocast_type is not None):
                # Keep only the loss. The output object would keep the logits alive during backward.
                loss = model(tokens, labels=tokens, use_cache=False).loss / plan.grad_accum
            scaler.scale(loss).backward()
        step_loss += loss.detach() / plan.world_size
        if is_last_micro_step:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if plan.world_size > 1:
                dist.all_reduce(step_loss)
            if launch.rank == 0:
                print(f"step {micro_step // plan.grad_accum}: loss {step_loss.item():.4f}")
            step_loss.zero_()


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        # Free the model first. If DDP were the process group's last owner, it would join gloo's
        # threads while holding the GIL, which those threads may be waiting for.
        gc.collect()
        dist.destroy_process_group()
