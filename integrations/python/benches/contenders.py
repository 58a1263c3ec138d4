"""The ways to run a job: with no limit, on restow, and with each peer.

A contender sets itself up in a process that has not started CUDA, and returns the job's arguments.
Where a peer's best settings depend on the job, each candidate is a contender.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jobs
import torch
from torch import nn

import restow
import restow.torch

Arguments = dict[str, Any]


def unlimited(job: str, budget: int | None) -> Arguments:
    return {"must_fit": True} if job == "oversized" else {}


def on_restow(job: str, budget: int | None) -> Arguments:
    if job == "sleep":
        restow.torch.install()
        return {
            "region": contextlib.nullcontext(),
            "go_to_sleep": restow.sleep,
            "wake": restow.wake,
        }
    restow.torch.install(budget=budget, overflow=True)
    return {}


def on_restow_without_packing(job: str, budget: int | None) -> Arguments:
    os.environ["RESTOW_PACKING"] = "0"
    return on_restow(job, budget)


def with_flextensor(job: str, budget: int | None, blocks: int, splits_layers: bool) -> Arguments:
    """It streams modules through `blocks` buffers. Fewer and smaller ones leave more for weights.

    Its budget is for weights alone. With none, it moves as much as it can hide behind the work.
    """
    import flextensor

    def offload(model: nn.Module) -> Callable[..., object]:
        parts = [".self_attn", ".mlp"] if splits_layers else [""]
        for index in range(len(model.layers)):
            for part in parts:
                model.get_submodule(f"layers.{index}{part}").cpu()
        torch.cuda.empty_cache()
        config = flextensor.OffloadConfig(
            include_patterns=[f"layers.*{part}" for part in parts],
            profiling_iters=2,
            num_blocks=blocks,
            min_blocks=blocks,
            max_gpu_mem_fraction=budget and budget / torch.cuda.mem_get_info()[1],
        )
        offloaded, calls = flextensor.offload(model, config=config), itertools.count(1)
        calls_to_profile = flextensor.get_offload_manager().iters_before_inference

        def forward(batch: torch.Tensor) -> object:
            output = offloaded(batch)
            # What profiling left in PyTorch's cache should not count against FlexTensor.
            if next(calls) == calls_to_profile:
                torch.cuda.empty_cache()
            return output

        return forward

    return {"offload": offload}


def with_diffusers(job: str, budget: int | None, records_streams: bool) -> Arguments:
    """Group offloading takes no budget: it fetches each block while the one before runs."""
    from diffusers.hooks import apply_group_offloading

    def offload(model: nn.Module) -> nn.Module:
        model.cpu()
        torch.cuda.empty_cache()
        options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": records_streams}
        apply_group_offloading(model, torch.device("cuda"), **options)
        return model

    return {"offload": offload}


def with_accelerate(job: str, budget: int) -> Arguments:
    """The layers that do not fit are pinned here, since accelerate does not pin them itself."""
    import accelerate

    def offload(model: nn.Module) -> nn.Module:
        layer_bytes = sum(weights.nbytes for weights in model.layers[0].parameters())
        # The embeddings, the activations, and the one weight that has been fetched.
        other_bytes = (2000 if job == "denoise" else 200) << 20
        resident = max(0, (budget - other_bytes) // layer_bytes)
        for weights in model.layers[resident:].parameters():
            weights.data = torch.empty_like(weights, device="cpu", pin_memory=True).copy_(
                weights.data
            )
        torch.cuda.empty_cache()
        places = dict.fromkeys(["embed_tokens", "norm", "rotary_emb"], 0)
        for index in range(len(model.layers)):
            places[f"layers.{index}"] = 0 if index < resident else "cpu"
        return accelerate.dispatch_model(model, places, main_device=0)

    return {"offload": offload}


def with_torchao(job: str, budget: int | None) -> Arguments:
    """It takes no budget: the gradients and the optimizer are on the host."""
    del sys.modules["torchao"]  # `paging.py` hid it.
    from torchao.optim import CPUOffloadOptimizer

    options = {"lr": jobs.LEARNING_RATE, "offload_gradients": True, "fused": True}
    return {"make_optimizer": partial(CPUOffloadOptimizer, **options)}


def with_torch_memory_saver(job: str, budget: int | None) -> Arguments:
    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = "torch"
    saver.retain_cpu_backup = True
    region = saver.region(enable_cpu_backup=True)
    return {"region": region, "go_to_sleep": saver.pause, "wake": saver.resume}


CONTENDERS: dict[str, Callable[[str, int | None], Arguments]] = {
    "unlimited": unlimited,
    "restow": on_restow,
    "restow-unpacked": on_restow_without_packing,
    "flextensor": partial(with_flextensor, blocks=4, splits_layers=False),
    "flextensor-2-layers": partial(with_flextensor, blocks=2, splits_layers=False),
    "flextensor-2-halves": partial(with_flextensor, blocks=2, splits_layers=True),
    "diffusers": partial(with_diffusers, records_streams=False),
    "diffusers-record-stream": partial(with_diffusers, records_streams=True),
    "accelerate": with_accelerate,
    "torchao": with_torchao,
    "torch_memory_saver": with_torch_memory_saver,
}
