"""Runs a share of PyTorch's own operator samples, forwards and backwards, and saves their results.

usage: operator_samples.py FOLDER SHARE SHARES. A fault ends the process, and a second run
carries on with the next operator.
"""

import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_leaves

SAMPLES = 2
# These give whatever was in the memory, or make NVRTC compile a kernel.
LEFT_OUT = ("empty", "new_empty", "resize", "jiterator")


def results_of(operator: OpInfo) -> list[torch.Tensor]:
    results, has_gradient = [], operator.supports_autograd
    samples = operator.sample_inputs("cuda", torch.float32, requires_grad=has_gradient)
    for sample in itertools.islice(samples, SAMPLES):
        given = tree_leaves([sample.input, sample.args, sample.kwargs])
        given = [it for it in given if isinstance(it, torch.Tensor) and it.requires_grad]
        made = tree_leaves(operator(sample.input, *sample.args, **sample.kwargs))
        made = [it.to_dense() for it in made if isinstance(it, torch.Tensor)]
        if sums := [it.abs().sum() for it in made if it.requires_grad]:
            made += torch.autograd.grad(sums, given, materialize_grads=True)
        results += [it.detach().to_dense().cpu() for it in made]
    return results


def run(folder: Path, operators: list[OpInfo]) -> None:
    for operator in operators:
        path = folder / operator.full_name
        if path.exists():
            continue
        torch.save("the process died", path)
        try:
            torch.manual_seed(0)
            torch.save(results_of(operator), path)
        except Exception as error:
            torch.save(str(error)[:60], path)
            torch.cuda.synchronize()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, share, shares = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    chosen = [it for it in op_db[share::shares] if not it.name.startswith(LEFT_OUT)]
    run(folder, [it for it in chosen if it.supports_dtype(torch.float32, "cuda")])
