"""A suite for `every_access.py`: PyTorch's own operator samples, forwards and backwards.

It needs the package `expecttest`.
"""

import io
import itertools

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SECONDS = 30
# An operator's samples are chosen among this many, of the first of these types that it supports.
SAMPLES = 24
TYPES = (torch.float32, torch.bfloat16, torch.complex64, torch.int64)
# These give whatever was in the memory.
LEFT_OUT = ("empty", "new_empty")
OPERATORS = {
    operator.full_name: operator
    for operator in op_db
    if not operator.name.startswith(LEFT_OUT) and operator.supported_dtypes("cuda") & set(TYPES)
}
NAMES = list(OPERATORS)


def may_round_differently(name: str) -> bool:
    return True


def tensors_in(values: object) -> list[torch.Tensor]:
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor)]


def results_of(name: str, inputs: bytes) -> list[torch.Tensor]:
    first, others, keywords = arguments = torch.load(io.BytesIO(inputs), weights_only=False)
    torch.manual_seed(0)
    results = [it.to_dense() for it in tensors_in(OPERATORS[name](first, *others, **keywords))]
    # Attention also returns its random state, which it leaves unwritten if there is no dropout.
    results = results[:2] if name.endswith("_attention_forward") else results
    variables = [it for it in tensors_in(arguments) if it.requires_grad]
    if variables and (outputs := [it for it in results if it.requires_grad]):
        weights = [it.detach() for it in outputs]
        results += tensors_in(torch.autograd.grad(outputs, variables, weights, allow_unused=True))
    # A view, or a tensor of zeros that has no memory, could not be saved as it is.
    return [torch.empty(it.shape, dtype=it.dtype).copy_(it.detach().to_dense()) for it in results]


def agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)


def is_unwritten(result: torch.Tensor) -> bool:
    """Whether it holds only what new memory is filled with. For booleans that is just `True`."""
    can_tell = result.numel() > 0 and result.dtype != torch.bool
    return can_tell and torch.allclose(result, torch.empty_like(result), 0, 0, equal_nan=True)


def defined_results_of(name: str, inputs: bytes) -> list[torch.Tensor | None]:
    """The results, with `None` for each that depends on a race or on what was in the memory.

    Those show in a second run, in which PyTorch avoids races and fills new memory with NaN or the
    largest integer. The first run may find such values left over, so agreeing is not enough.
    """
    results = results_of(name, inputs)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        pairs = zip(results, results_of(name, inputs), strict=True)
        return [a if agree(a, b) and not is_unwritten(b) else None for a, b in pairs]
    finally:
        torch.use_deterministic_algorithms(False)


def samples_of(name: str, count: int) -> list[tuple[bytes, list[torch.Tensor | None]]]:
    """The largest sample, and others spread over the larger half. The first few are often empty."""
    operator = OPERATORS[name]
    dtype = next(it for it in TYPES if operator.supports_dtype(it, "cuda"))
    has_gradient = dtype in operator.supported_backward_dtypes("cuda")
    candidates = operator.sample_inputs("cuda", dtype, requires_grad=has_gradient)
    candidates = [(it.input, it.args, it.kwargs) for it in itertools.islice(candidates, SAMPLES)]
    candidates.sort(key=lambda arguments: -sum(it.numel() for it in tensors_in(arguments)))
    stride = max(1, len(candidates) // (2 * count))
    samples, failure = [], ValueError("no sample has a result that is defined")
    for arguments in candidates[::stride]:
        try:
            torch.save(arguments, inputs := io.BytesIO())
            results = defined_results_of(name, inputs.getvalue())
        except Exception as error:
            failure = error
            continue
        if not results or any(it is not None for it in results):
            samples.append((inputs.getvalue(), results))
        if len(samples) == count:
            break
    if not samples:
        raise failure
    return samples
