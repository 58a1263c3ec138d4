"""The programs that `paging.py` runs in less memory than they need. None of them knows of restow.

A job builds its model on the device with random weights, and runs its steps under a `Meter`. The
peers all change the program, so a job that they can run takes that change as an argument.
"""

import contextlib
import copy
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator

import torch
import transformers
from meter import Meter
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

Offload = Callable[[nn.Module], Callable[..., object]]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
VOCABULARY = 8192
LEARNING_RATE = 1e-4


@contextlib.contextmanager
def building(dtype: torch.dtype = torch.bfloat16) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        yield
    torch.set_default_dtype(torch.float32)


@torch.no_grad()
def fill(model: nn.Module) -> nn.Module:
    """Gives the matrices normally distributed values, which pack as trained weights do."""
    for weights in model.parameters():
        if weights.dim() > 1:
            weights.normal_(0, 0.02)
    return model


def tokens(*shape: int) -> Tensor:
    return torch.randint(VOCABULARY, shape, device="cuda")


def llama(layers: int, kind: type[nn.Module] = LlamaModel, width: int = 4096) -> nn.Module:
    shape = {"hidden_size": width, "intermediate_size": 3 * width}
    shape |= {"num_attention_heads": width // 128, "num_hidden_layers": layers}
    with building():
        return kind(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **shape)).eval()


def forward_pass(model: nn.Module, batch: Tensor) -> Callable[[], Tensor]:
    """The last position's output depends on every weight and every token."""
    return torch.no_grad()(lambda: model(batch).last_hidden_state[:, -1])


def train_reproducibly() -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def denoise(meter: Meter, offload: Offload = lambda model: model) -> None:
    """16,384 tokens through the same weights again and again, as in a diffusion transformer."""
    batch = tokens(4, 4096)
    meter.repeat(forward_pass(offload(llama(14)), batch))


def decode(meter: Meter, offload: Offload = lambda model: model) -> None:
    """One token at a time, so that the link is all that counts."""
    batch = tokens(1, 1)
    meter.repeat(forward_pass(offload(llama(14)), batch))


def finetune(meter: Meter, make_optimizer: MakeOptimizer | None = None) -> None:
    """AdamW with gradient checkpointing and clipping, 16,384 tokens a step.

    An optimizer that offloads has taken the gradients before they could be clipped.
    """
    train_reproducibly()
    model, batch = llama(5).train(), tokens(8, 2048)
    model.gradient_checkpointing_enable()
    if make_optimizer:
        optimizer = make_optimizer(model.parameters())
    else:
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step() -> Tensor:
        loss = model(batch).last_hidden_state[..., :64].float().square().mean()
        loss.backward()
        if not make_optimizer:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    meter.repeat(step)


def pipeline(meter: Meter, offload: Offload = lambda model: model) -> None:
    """diffusers' Flux with 12 of its 57 blocks: four denoising steps, and decoding the image."""
    import diffusers

    with building():
        transformer = diffusers.FluxTransformer2DModel(num_layers=4, num_single_layers=8)
        autoencoder = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            latent_channels=16,
            shift_factor=0.0,
        )
        prompt = {"prompt_embeds": torch.randn(1, 512, 4096)}
        prompt |= {"pooled_prompt_embeds": torch.randn(1, 768)}
    flux = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=fill(autoencoder).eval(),
        transformer=offload(fill(transformer).eval()),
        **dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"]),
    )
    flux.set_progress_bar_config(disable=True)
    picture = {"height": 1024, "width": 1024, "num_inference_steps": 4, "output_type": "pt"}
    meter.repeat(lambda: flux(**prompt, **picture).images[..., ::16, ::16])


def generate(meter: Meter) -> None:
    """Sixteen prompts of 1,024 tokens, and six more tokens for each, with a growing cache."""
    # cuDNN's attention plans each new length for long, and need not repeat its results.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model, prompts = llama(8, LlamaForCausalLM), tokens(16, 1024)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "use_cache": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    meter.repeat(lambda: model.generate(prompts, **options).logits[-1][:, :256])


def trainer(meter: Meter) -> None:
    """transformers' `Trainer` on BERT, with another length at each step."""
    train_reproducibly()
    torch.backends.cuda.enable_cudnn_sdp(False)
    with building(torch.float32):
        model = transformers.BertForMaskedLM(transformers.BertConfig())
    dice = random.Random(1)
    batches = [torch.randint(VOCABULARY, (24, dice.randint(300, 512))) for _ in range(meter.steps)]

    class Timing(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            meter.start()

        def on_step_end(self, *_: object, **__: object) -> None:
            meter.end_step(model.bert.embeddings.position_embeddings.weight[:4])

    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            save_strategy="no",
            disable_tqdm=True,
        )
        training = transformers.Trainer(
            model,
            options,
            data_collator=lambda items: {"input_ids": items[0], "labels": items[0]},
            train_dataset=batches,
            callbacks=[Timing],
        )
        training.remove_callback(transformers.PrinterCallback)
        training.train()


def experts(meter: Meter) -> None:
    """A mixture of experts, over 16,384 new tokens at each step."""
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, num_hidden_layers=12, use_cache=False, **shape
    )
    with building():
        model = transformers.MixtralModel(config).eval()
    meter.repeat(lambda: forward_pass(model, tokens(4, 4096))())


def compiled(meter: Meter) -> None:
    """`denoise` under `torch.compile`. The layers share one compiled graph."""

    def compile_layers(model: nn.Module) -> nn.Module:
        for layer in model.layers:
            layer.compile(fullgraph=True, options={"deterministic": True})
        return model

    denoise(meter, compile_layers)


def random_bytes(meter: Meter) -> None:
    """One pass over 5.25 GiB of bytes that do not pack, like quantised weights."""
    blocks = [torch.randint(256, (32 << 20,), dtype=torch.uint8, device="cuda") for _ in range(168)]
    meter.repeat(lambda: torch.stack([block.view(torch.int64).sum() for block in blocks]))


def small_kernels_step() -> Callable[[], Tensor]:
    start = torch.ones(256, 256, device="cuda")

    def step() -> Tensor:
        x = start
        for _ in range(10_000):
            x = (x * x).sub(start).relu()
        return x[0]

    return step


def small_kernels(meter: Meter) -> None:
    """30,000 kernels that the host limits."""
    meter.repeat(small_kernels_step())


def oversized(meter: Meter, must_fit: bool = False) -> None:
    """4,096 tokens through weights of 1.25 times the device.

    With `must_fit`, one layer stands for all. Filled with each layer's weights in turn, it gives
    the result. Left as it is, it gives the time that a larger device would take.
    """

    def fill_again(layer: nn.Module, inputs: object) -> None:
        fill(layer)

    model, batch = llama(1, width=8192), tokens(1, 4096)
    layer, step = model.layers[0], forward_pass(model, batch)
    layer_bytes = sum(weights.nbytes for weights in layer.parameters())
    count = round(1.25 * torch.cuda.mem_get_info()[1] / layer_bytes)
    model.config.num_hidden_layers = count
    if must_fit:
        model.layers = nn.ModuleList([layer] * count)
        with layer.register_forward_pre_hook(fill_again):
            result = step()
        meter.repeat(lambda: (step(), result)[1])
    else:
        model.layers = nn.ModuleList([fill(copy.deepcopy(layer)) for _ in range(count)])
        del layer
        meter.repeat(step)


def sleep(
    meter: Meter,
    region: contextlib.AbstractContextManager[None],
    go_to_sleep: Callable[[], None],
    wake: Callable[[], None],
) -> None:
    """6 GiB of weights sleep and wake, and a CUDA graph that reads them all must still be right."""
    with region, building():
        weights = [torch.empty(8192, 4096).normal_(0, 0.02) for _ in range(96)]
    with building():
        inputs, outputs = torch.randn(4096, 8), torch.zeros(len(weights), 8192, 8)

    def multiply() -> None:
        for matrix, output in zip(weights, outputs, strict=True):
            torch.mm(matrix, inputs, out=output)

    multiply()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply()

    def replay() -> Tensor:
        outputs.zero_()
        graph.replay()
        return outputs

    meter.time_alone("replay", replay)
    for _ in range(meter.steps):
        meter.time_alone("sleep", go_to_sleep)
        meter.time_alone("wake", wake)
        meter.time_alone("replay", replay)
