"""A suite for `every_access.py`: small programs that use each of the libraries beneath PyTorch."""

from collections.abc import Callable

import torch
import torchvision
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaForCausalLM, MixtralForCausalLM

SAMPLES = 1
SECONDS = 90
VOCABULARY = 2048
Program = Callable[[], list[Tensor]]
PROGRAMS: dict[str, Program] = {}


def program(function: Program) -> Program:
    PROGRAMS[function.__name__] = function
    return function


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(*shape, dtype=dtype, device="cuda")


def tokens(*shape: int) -> Tensor:
    return torch.randint(VOCABULARY, shape, device="cuda")


def language_model(kind: type[nn.Module], dtype: torch.dtype, **more: int) -> nn.Module:
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return kind(kind.config_class(vocab_size=VOCABULARY, **sizes, **heads, **more)).to(
        "cuda", dtype
    )


def train(
    model: nn.Module, loss_of: Callable[[nn.Module], Tensor], **options: float
) -> list[Tensor]:
    optimizer = torch.optim.AdamW(model.to("cuda").parameters(), 1e-3, **options)
    for _ in range(2):
        loss = loss_of(model)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return [loss, *model.parameters()]


def language_loss(model: nn.Module) -> Tensor:
    batch = tokens(4, 256)
    return model(input_ids=batch, labels=batch).loss


@program
def compiled() -> list[Tensor]:
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 8))
    model = torch.compile(model, options={"deterministic": True})
    return train(model, lambda it: it(random(64, 256)).square().mean())


@program
def llama_with_fused_adamw() -> list[Tensor]:
    return train(language_model(LlamaForCausalLM, torch.bfloat16), language_loss, fused=True)


@program
def generation() -> list[Tensor]:
    model = language_model(LlamaForCausalLM, torch.float16)
    return [model.generate(tokens(2, 64), max_new_tokens=4, do_sample=True, top_p=0.9)]


@program
def experts() -> list[Tensor]:
    model = language_model(MixtralForCausalLM, torch.bfloat16, num_local_experts=4)
    return train(model, language_loss, foreach=True)


@program
def resnet() -> list[Tensor]:
    model = torchvision.models.resnet18().half().to(memory_format=torch.channels_last)
    images = random(8, 3, 96, 96, dtype=torch.float16)
    return train(model, lambda it: it(images).float().square().mean(), eps=1e-3)


@program
def convolutions_in_3d() -> list[Tensor]:
    model = nn.Sequential(nn.Conv3d(8, 32, 3), nn.GroupNorm(4, 32), nn.ConvTranspose3d(32, 8, 3))
    return train(model, lambda it: it(random(2, 8, 16, 16, 16)).square().mean())


@program
def lstm() -> list[Tensor]:
    model = nn.LSTM(128, 256, 2, dropout=0.2)
    return train(model, lambda it: it(random(20, 8, 128))[0].square().mean())


@program
def attention() -> list[Tensor]:
    results = []
    for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"):
        query = random(2, 4, 128, 64, dtype=torch.bfloat16).requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, name)):
            output = nn.functional.scaled_dot_product_attention(
                query, query * 2, query + 1, is_causal=True
            )
        output.float().square().sum().backward()
        results += [output, query.grad]
    return results


@program
def batched_solves() -> list[Tensor]:
    matrices = random(64, 32, 32)
    definite = matrices @ matrices.mT + torch.eye(32, device="cuda")
    return [torch.linalg.solve(matrices, random(64, 32, 4)), torch.linalg.cholesky(definite)]


@program
def decompositions() -> list[Tensor]:
    matrix, linalg = random(300, 300), torch.linalg
    return [linalg.qr(matrix).R, linalg.svdvals(matrix), linalg.eigvalsh(matrix + matrix.T)]


@program
def grouped_products() -> list[Tensor]:
    ends = torch.tensor([64, 128, 192, 256], dtype=torch.int32, device="cuda")
    return [torch._grouped_mm(random(256, 128).bfloat16(), random(4, 64, 128).bfloat16().mT, ends)]


@program
def sparse_product() -> list[Tensor]:
    return [random(300, 300).relu().to_sparse_csr() @ random(300, 64)]


@program
def transforms_sorts_and_copies() -> list[Tensor]:
    x = random(300, 1000)
    ordered = [x.sort().values, x.round().unique(), x.topk(5).values, x.flip(0).cumsum(1)]
    return [torch.fft.rfft2(x).abs(), *ordered, torch.cat(x.split(1)[:200]), x[x > 1], x.t().cpu()]


@triton.jit
def double(source, target):  # noqa: ANN001, ANN201
    places = tl.arange(0, 1024)
    tl.store(target + places, 2 * tl.load(source + places))


@triton.jit
def double_through_table(table, sign, target):  # noqa: ANN001, ANN201
    source, places = (tl.load(table) * sign).to(tl.pointer_type(tl.float32)), tl.arange(0, 1024)
    tl.store(target + places, 2 * tl.load(source + places))


@program
def triton_kernel() -> list[Tensor]:
    source, target = random(1024), random(1024)
    double[(1,)](source, target)
    return [target]


@program
def triton_kernel_with_a_table(sign: int = 1) -> list[Tensor]:
    source, target = random(1024), random(1024)
    table = torch.tensor([sign * source.data_ptr()], device="cuda")
    double_through_table[(1,)](table, sign, target)
    return [target]


@program
def hidden_pointer_that_must_fault() -> list[Tensor]:
    """Nothing can recognise a negated pointer. Its fault shows that a missed access is noticed."""
    return triton_kernel_with_a_table(sign=-1)


NAMES = list(PROGRAMS)


def may_round_differently(name: str) -> bool:
    return name == "sparse_product"


def results_of(name: str, inputs: None) -> list[Tensor]:
    torch.manual_seed(1)
    return [it.detach().cpu() for it in PROGRAMS[name]()]


def samples_of(name: str, count: int) -> list[tuple[None, list[Tensor]]]:
    return [(None, results_of(name, None))]
