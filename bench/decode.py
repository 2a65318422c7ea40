"""Time one decode step of a language model in bf16, W4A4 and W4A16.

On a GPU the step is replayed from a graph. On a CPU the time is that of the process, in one thread.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, GptOssConfig, LlamaConfig

from bench._models import DEVICE, recipes, with_humming

SHAPES = {
    "Llama-3.2-1B": LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32,
        num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True,
    ),
    "Llama-3-8B": LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256),
    "gpt-oss-20b": GptOssConfig(num_hidden_layers=24, num_local_experts=32),
}  # fmt: skip
GPU_RUNS, CPU_RUNS = 100, 15

Step = Callable[[], object]


def decode_step(model: Any, batch: int, context: int) -> Step:
    """A step that gives each sequence its token number `context`, and can be repeated."""
    tokens = torch.randint(model.config.vocab_size, (batch, context), device=DEVICE)
    cache: Any = DynamicCache()
    # Newer versions of transformers renamed this argument.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    model(tokens[:, :-1], **{keyword: cache})
    # Given in full, so that the step does not wait for the GPU to work them out.
    mask = torch.ones(batch, 1, 1, context, dtype=torch.bool, device=DEVICE)
    positions = torch.full((batch, 1), context - 1, device=DEVICE)
    prefilled = [(layer, layer.keys, layer.values) for layer in cache.layers]

    def step() -> object:
        for layer, keys, values in prefilled:
            layer.keys, layer.values = keys, values
        inputs = {"attention_mask": mask, "position_ids": positions, keyword: cache}
        return model(tokens[:, -1:], **inputs).logits

    return step


def graph_timer(step: Step) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def milliseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return milliseconds


def cpu_timer(step: Step) -> Callable[[], float]:
    def milliseconds() -> float:
        start = time.process_time()
        step()
        return (time.process_time() - start) * 1e3

    return milliseconds


def median_times(steps: dict[str, Step]) -> dict[str, float]:
    """The steps take turns, so that drift hits all of them alike."""
    for step in steps.values():
        step()  # builds the kernels
    make_timer, runs = (graph_timer, GPU_RUNS) if DEVICE.type == "cuda" else (cpu_timer, CPU_RUNS)
    timers = {name: make_timer(step) for name, step in steps.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(runs)]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or folder")
    parser.add_argument(
        "--shape", choices=SHAPES, default="Llama-3.2-1B", help="or else this, with random weights"
    )
    parser.add_argument("--humming", action="store_true", help="also its W4A16 linear layers")
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="numbers of sequences")
    parser.add_argument("--context", type=int, default=128, help="tokens in each sequence")
    options = parser.parse_args(arguments)
    if min(options.batch) < 1 or options.context < 2:
        parser.error("--batch must be at least 1, and --context at least 2")

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model: Any
    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    else:
        with DEVICE:
            model = AutoModelForCausalLM.from_config(SHAPES[options.shape], dtype=torch.bfloat16)
    models = dict(recipes(model.to(DEVICE).eval()))

    where = (
        f"{torch.cuda.get_device_name()}, in a graph" if DEVICE.type == "cuda" else "one CPU core"
    )
    print(options.model or f"{options.shape}'s shape", f"on {where}, torch {torch.__version__}")
    for batch in options.batch:
        if options.humming:
            models["Humming"] = with_humming(models["W4A16"], batch)
        steps = {name: decode_step(m, batch, options.context) for name, m in models.items()}
        times = median_times(steps)
        for name, ms in times.items():
            print(f"batch {batch:<4} {name:7} {ms:9.3f} ms  {ms / times['bf16']:5.2f} times bf16's")


if __name__ == "__main__":
    main()
