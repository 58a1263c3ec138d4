"""Real models with random weights. `compare.py` runs each in a process of its own."""

import gc
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator

import timm
import torch
import torchvision
from jobs import small_kernels_step
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM

import restow

# A workload builds its model, and returns its steps. Their argument seeds the lengths.
Steps = Callable[[int], object]
CAP = 4 << 30


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 30000, (batch, length), device="cuda")


def llama() -> LlamaForCausalLM:
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, num_attention_heads=16
    )
    return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)


def trainer(model: torch.nn.Module, batch: int, lengths: tuple[int, int], count: int) -> Steps:
    optimizer = torch.optim.AdamW([it for it in model.train().parameters() if it.requires_grad])

    def steps(seed: int) -> None:
        dice = random.Random(seed)
        for _ in range(count):
            ids = tokens(batch, dice.randint(*lengths))
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


def bert_changing_lengths() -> Steps:
    return trainer(BertForMaskedLM(BertConfig()), 16, (64, 512), 12)


def llama_lora() -> Steps:
    model = get_peft_model(llama(), LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return trainer(model, 4, (256, 1024), 10)


def llama_generation() -> Steps:
    model = llama().eval()

    def steps(seed: int) -> None:
        dice = random.Random(seed)
        for _ in range(4):
            prompt = tokens(8, dice.randint(256, 1800))
            model.generate(prompt, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)

    return steps


def resnet_changing_sizes() -> Steps:
    model = torchvision.models.resnet50()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def steps(seed: int) -> None:
        for side in (128, 160, 192, 224) * 3:
            model(torch.randn(48, 3, side, side, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


def timm_model_swapping() -> Steps:
    def steps(seed: int) -> None:
        resident: list[torch.nn.Module] = []
        for name in ("vit_base_patch16_224", "convnext_small", "resnet50", "vit_large_patch32_224"):
            with torch.device("cuda"):
                resident = [*resident[-1:], timm.create_model(name).eval()]
            with torch.no_grad():
                resident[-1](torch.randn(64, 3, 224, 224, device="cuda"))

    return steps


def small_kernels() -> Steps:
    step = small_kernels_step()
    return lambda seed: step()


def growing_tensor() -> Steps:
    """A worst case: each result is a little larger than the hole that the last one left."""

    def steps(seed: int) -> None:
        x = torch.zeros(0, 1024, device="cuda")
        for _ in range(200):
            x = torch.cat([x, torch.ones(200, 1024, device="cuda")])

    return steps


def random_sizes() -> Steps:
    """A worst case: large sizes that never repeat, and almost no work."""

    def steps(seed: int) -> None:
        dice, kept = random.Random(seed), {}
        for _ in range(1000):
            kept[dice.randrange(30)] = torch.zeros(dice.randint(1 << 20, 50 << 20), device="cuda")

    return steps


def measure(steps_of: Callable[[], Steps]) -> Iterator[dict[str, object]]:
    """The first run builds the model. Each later one has new lengths."""
    # cuDNN's attention plans each new length for so long that it would hide any allocator's time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    began = time.perf_counter()
    with torch.device("cuda"):
        steps = steps_of()
    for seed in itertools.count():
        steps(seed)
        torch.cuda.synchronize()
        yield {
            "seconds": time.perf_counter() - began,
            "mappings": restow.statistics().driver_mappings,
            "live": torch.cuda.memory_stats()["requested_bytes.all.peak"],
            "reserved": torch.cuda.max_memory_reserved(),
        }
        gc.collect()
        began = time.perf_counter()


def largest_batch() -> dict[str, object]:
    """Bisects BERT's batch. `cudaMallocAsync` caps only live bytes, so this checks what it held."""
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])

    def trains(batch: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with torch.device("cuda"):
            model = BertForMaskedLM(BertConfig())
        try:
            trainer(model, batch, (32, 128), 6)(0)
        except torch.OutOfMemoryError:
            return False
        return torch.cuda.max_memory_reserved() <= CAP

    passes, fails = 0, 64
    while fails - passes > 1:
        middle = (passes + fails) // 2
        passes, fails = (middle, fails) if trains(middle) else (passes, middle)
    return {"batch": passes}


def serve(name: str) -> None:
    """Answers once it is ready, and then to each `run`, and to the `free` that ends them."""
    torch.zeros(1, device="cuda")
    print({}, flush=True)
    runs = iter(largest_batch, None) if name == "largest_batch" else measure(globals()[name])
    while sys.stdin.readline() == "run\n":
        print(json.dumps(next(runs)), flush=True)
    del runs
    gc.collect()
    torch.cuda.empty_cache()
    print({}, flush=True)
    # Ending would disturb the next one's timing.
    sys.stdin.read()


if __name__ == "__main__":
    serve(sys.argv[1])
