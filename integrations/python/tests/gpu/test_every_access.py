"""Whether paging sees every access. Under RESTOW_EVICT_ALL, one that it misses faults."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from programs import run

EVICT_ALL = {"RESTOW_EVICT_ALL": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
LAUNCH = ("-m", "restow", "--overflow")
SHARES = 2
MOST_FAULTS = 4

START = """
import torch, transformers
from torch import nn
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True
random = lambda *shape: torch.randn(*shape, device="cuda")
def train(model, loss, **options):
    optimizer = torch.optim.AdamW(model.cuda().parameters(), **options)
    loss(model).float().square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1), optimizer.step()
    return loss(model)
def language_model(name, **more):
    shape = dict(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    config = transformers.AutoConfig.for_model(name, num_attention_heads=8, **shape, **more)
    return transformers.AutoModelForCausalLM.from_config(config).cuda().bfloat16()
tokens = torch.randint(512, (2, 64), device="cuda")
"""
CASES = {
    "fused": "train(language_model('llama'), lambda it: it(tokens).logits, fused=True)",
    "experts": "train(language_model('mixtral'), lambda it: it(tokens).logits, foreach=True)",
    "generation": "language_model('llama').generate(tokens, max_new_tokens=3, do_sample=True)",
    "lstm": "train(nn.LSTM(64, 128, 2), lambda it: it(random(10, 4, 64))[0])",
    "convolution": "train(nn.Conv3d(8, 32, 3), lambda it: it(random(2, 8, 16, 16, 16)))",
    "solve": "torch.linalg.solve(random(64, 32, 32), random(64, 32, 4))",
    "compiled": "torch.compile(lambda it: (it @ it).sin().sum(0))(random(256, 256))",
}


@pytest.mark.parametrize("case", CASES)
def test_a_program_gives_the_same_bits(tmp_path: Path, case: str) -> None:
    source = f"{START}print({CASES[case]}.flatten()[-4096:].tolist())"
    default = run(tmp_path, source, **EVICT_ALL).stdout
    assert run(tmp_path, source, *LAUNCH, **EVICT_ALL).stdout == default


@pytest.mark.alone
def test_pytorchs_operator_samples_give_the_same_results(tmp_path: Path) -> None:
    """It needs the package `expecttest`."""
    script = Path(__file__).with_name("operator_samples.py")

    def run_share(folder: Path, launcher: tuple[str, ...], share: int) -> None:
        folder.mkdir(exist_ok=True)
        command = [sys.executable, *launcher, script, folder, str(share), str(SHARES)]
        attempts = (subprocess.run(command, env=os.environ | EVICT_ALL) for _ in range(MOST_FAULTS))
        assert any(attempt.returncode == 0 for attempt in attempts)

    sides = [(tmp_path / "default", ()), (tmp_path / "restow", LAUNCH)]
    with ThreadPoolExecutor(2 * SHARES) as pool:
        runs = [pool.submit(run_share, *side, share) for side in sides for share in range(SHARES)]
    assert not [it.exception() for it in runs if it.exception()]

    def is_same(name: str) -> bool:
        default, ours = (torch.load(folder / name) for folder, _ in sides)
        if isinstance(default, str) or isinstance(ours, str):
            return default == ours
        # Atomic additions make some results differ from run to run.
        pairs = zip(default, ours, strict=True)
        return all(torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs)

    names = sorted(path.name for path in sides[0][0].iterdir())
    ran = [name for name in names if not isinstance(torch.load(sides[0][0] / name), str)]
    print(f"{len(ran)} operators ran")
    assert len(ran) > 500 and [name for name in names if not is_same(name)] == []
