"""Unchanged programs in less memory than they need, beside the same programs with no limit.

usage: paging.py JOB[:BUDGET]..., such as `decode:2.9G`. Each runs in a process of its own.
With the budget `on`, overflow is allowed and everything fits.
"""

import hashlib
import os
import random
import signal
import sys
import time
import traceback
from collections.abc import Callable

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

import restow
import restow.torch

Step = Callable[[], torch.Tensor]
STEPS = 8
VOCABULARY = 8192


def llama(layers: int) -> LlamaForCausalLM:
    torch.set_default_dtype(torch.bfloat16)
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, use_cache=False, **shape)
    with torch.device("cuda"):
        return LlamaForCausalLM(config)


def forward_passes(shape: tuple[int, int]) -> Step:
    model, tokens = llama(14).eval(), torch.randint(VOCABULARY, shape, device="cuda")
    return torch.no_grad()(lambda: model.model(tokens).last_hidden_state[:, -1].float().sum())


def denoise() -> Step:
    """16,384 tokens through the same weights again and again, as in a diffusion transformer."""
    return forward_passes((4, 4096))


def decode() -> Step:
    """One token at a time, so that the link is all that counts."""
    return forward_passes((1, 1))


def finetune() -> Step:
    """AdamW with gradient checkpointing and clipping, 16,384 tokens a step."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    model, tokens = llama(5).train(), torch.randint(VOCABULARY, (8, 2048), device="cuda")
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> torch.Tensor:
        loss = model.model(tokens).last_hidden_state[..., :64].float().square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def generate() -> Step:
    """Sixteen prompts of 1,024 tokens, and six more tokens for each, with a growing cache."""
    model, prompts = llama(8).eval(), torch.randint(VOCABULARY, (16, 1024), device="cuda")
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    return lambda: model.generate(prompts, use_cache=True, pad_token_id=0, **lengths).sum()


def lengths() -> Step:
    """Training BERT, with another length at each step."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    with torch.device("cuda"):
        model = transformers.BertForMaskedLM(transformers.BertConfig())
    optimizer, dice = torch.optim.AdamW(model.parameters(), 1e-4), random.Random(1)

    def step() -> torch.Tensor:
        tokens = torch.randint(VOCABULARY, (24, dice.randint(300, 512)), device="cuda")
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def experts() -> Step:
    """A mixture of experts, over 16,384 new tokens at each step."""
    torch.set_default_dtype(torch.bfloat16)
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=12, **shape)
    with torch.device("cuda"):
        model = transformers.MixtralForCausalLM(config).eval()

    @torch.no_grad()
    def step() -> torch.Tensor:
        tokens = torch.randint(VOCABULARY, (4, 4096), device="cuda")
        return model(tokens, use_cache=False).logits[:, -1].float().sum()

    return step


def small_kernels() -> Step:
    ones = torch.ones(256, device="cuda")

    def step() -> torch.Tensor:
        total = ones
        for _ in range(10_000):
            total = total * 1.0 + ones
        return total.sum()

    return step


def measure(job: str, budget: str) -> None:
    if budget:
        restow.torch.install(budget=None if budget == "on" else budget, overflow=True)
    torch.manual_seed(1)
    # cuDNN's attention plans each new length for long, and need not repeat its results.
    torch.backends.cuda.enable_cudnn_sdp(job not in ("generate", "lengths"))
    step, milliseconds, results = globals()[job](), [], []
    for _ in range(STEPS):
        torch.cuda.synchronize()
        before, start = restow.statistics(), time.perf_counter()
        results.append(step().item())
        milliseconds.append(round((time.perf_counter() - start) * 1000, 1))
    after = restow.statistics()
    gib = {
        "peak live": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "pinned": after.pinned_bytes,
        "last step out": after.spilled_bytes - before.spilled_bytes,
        "in": after.fetched_bytes - before.fetched_bytes,
    }
    figures = ", ".join(f"{name} {value / 2**30:.2f}" for name, value in gib.items())
    digest = hashlib.sha256(repr(results).encode()).hexdigest()[:8]
    print(f"{job} {budget or 'no limit'}: {digest}; ms {milliseconds}; GiB: {figures}", flush=True)


if __name__ == "__main__":
    for word in sys.argv[1:]:
        if os.fork() == 0:
            signal.alarm(40)
            try:
                measure(*word.partition(":")[::2])
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.wait()
