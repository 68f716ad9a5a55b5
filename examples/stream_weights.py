"""Runs a language model from its checkpoint, one layer at a time, keeping half of it on the GPU.

    python examples/stream_weights.py                                       # distilgpt2, in float32
    python examples/stream_weights.py HuggingFaceTB/SmolLM2-135M-Instruct   # in bfloat16
    python examples/stream_weights.py --random                              # offline

An inference plan says which device runs each layer. With no GPU, each layer is read into host
memory as it is needed. Needs transformers and accelerate.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import hwcfg
from hwcfg.device import DeviceDispatcher, ensure_on, ensure_on_cached, open_weights

NEW_TOKENS = 4


def empty_model(folder: str) -> Any:
    """Builds the model with its parameters on the meta device, where they take no memory."""
    config = AutoConfig.from_pretrained(folder)
    if config.dtype is None:  # like from_pretrained, use the first float weight's dtype
        stored = (torch.from_dlpack(ensure_on(w, "cpu")) for w in open_weights(folder).values())
        config.dtype = next(tensor.dtype for tensor in stored if tensor.is_floating_point())
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{folder} is quantized, and only unquantized weights can be streamed")
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    return model.eval()


def layers_of(module: Any) -> Iterator[Any]:
    """Yields each transformer block, and each embedding, norm or head outside the blocks."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield from child
        elif any(True for _ in child.parameters(recurse=False)):
            yield child
        else:
            yield from layers_of(child)


def dispatcher_for(model: Any, plan: hwcfg.InferencePlan) -> DeviceDispatcher:
    """Gives each of layers_of() the device that the plan's map has for it, or for a parent."""
    device_map = plan.device_map or {}
    paths = {module: path for path, module in model.named_modules()}
    devices = []
    for layer in layers_of(model):
        path = paths[layer]
        while path and path not in device_map:
            path = path.rpartition(".")[0]
        devices.append(device_map[path])
    # A real program would use all the room. Half of the weights is enough to show the eviction.
    room = plan.budget_bytes - (plan.peak_bytes - plan.weights_bytes)
    return DeviceDispatcher(devices, capacity_bytes=max(min(room, plan.weights_bytes // 2), 0))


def stored_names(model: Any, weights: Mapping[str, Any]) -> dict[str, str]:
    """Maps each of the model's parameters and saved buffers to its key in the checkpoint."""
    state = model.state_dict(keep_vars=True)
    # Some files omit the model's prefix.
    found = {
        name: key
        for name in state
        for key in (name.removeprefix(f"{model.base_model_prefix}."), name)
        if key in weights
    }
    # A tied parameter is stored under only one of its names, unless it was trained untied.
    tied = {state[name]: key for name, key in found.items()}
    if absent := [name for name, tensor in state.items() if tensor not in tied]:
        raise ValueError(
            f"the checkpoint has no {absent[0]}. It is incomplete, or transformers renames or "
            "merges this model's weights as it loads them, which this example cannot do"
        )
    return {name: found.get(name, tied[tensor]) for name, tensor in state.items()}


def stream(model: Any, weights: Mapping[str, Any], dispatcher: DeviceDispatcher) -> None:
    """Makes each layer fetch its weights before it runs, and release them afterwards."""
    stored_as = stored_names(model, weights)
    for name, buffer in model.named_buffers():  # buffers are small, so they stay in memory
        if name in stored_as:
            buffer.copy_(torch.from_dlpack(ensure_on(weights[stored_as[name]], "cpu")))
    layers = list(layers_of(model))
    paths = {module: path for path, module in model.named_modules()}
    keys = [
        {
            name: stored_as[f"{paths[layer]}.{name}"]
            for name, _ in layer.named_parameters(remove_duplicate=False)
        }
        for layer in layers
    ]

    def assign(layer: Any, name: str, tensor: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, torch.nn.Parameter(tensor, False))

    def fetch(i: int, layer: Any, *inputs: Any) -> Any:
        place = dispatcher.layer_placement(i)
        cache = dispatcher.get_weight_cache(place.gpu) if place.type == "cuda" else None
        for name, key in keys[i].items():
            tensor = torch.from_dlpack(ensure_on_cached(weights[key], place, cache, key))
            assign(layer, name, tensor.to(layer.get_parameter(name).dtype))
        if dispatcher.is_layer_on_gpu(i + 1):  # upload the next layer while this one computes
            next_cache = dispatcher.get_weight_cache(dispatcher.layer_placement(i + 1).gpu)
            for key in keys[i + 1].values():
                next_cache.prefetch(key, weights[key])
        for buffer in layer.buffers():
            buffer.data = buffer.to(tensor.device)
        return send_to_device(inputs, tensor.device)

    def release(layer: Any, inputs: Any, output: Any) -> None:
        for name, parameter in list(layer.named_parameters()):
            assign(layer, name, parameter.to("meta"))

    for i, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(fetch, i), with_kwargs=True)
        layer.register_forward_hook(release)


def generate(folder: str, tokens: list[int], *, check: bool) -> list[int]:
    weights, model = open_weights(folder), empty_model(folder)
    device: Literal["cuda", "cpu"] = "cuda" if torch.cuda.is_available() else "cpu"
    context = len(tokens) + NEW_TOKENS
    plan = hwcfg.plan_inference(folder, context=context, dtype=model.dtype, device=device)
    dispatcher = dispatcher_for(model, plan)
    stream(model, weights, dispatcher)
    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(device) if check else None

    for _ in range(NEW_TOKENS):
        inputs = torch.tensor([tokens], device=device)
        with torch.no_grad():
            logits = model(inputs).logits
            if plain:
                torch.testing.assert_close(logits, plain(inputs).logits)
        tokens = [*tokens, int(logits[0, -1].argmax())]
    size, count = sum(w.nbytes for w in weights.values()), len(list(layers_of(model)))
    places = " and ".join(dict.fromkeys(plan.layer_devices or ()))
    print(f"{size / 1e6:.0f} MB of {logits.dtype} in {count} layers, on {places}.")
    if plain:
        print("The logits equal plain torch's.")
    if device != "cpu":
        print(dispatcher.get_weight_cache(0).stats())
    return tokens


def save_random_model(folder: str) -> None:
    config = LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=2,
        vocab_size=999,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def main() -> None:
    hwcfg.bind()
    parser = argparse.ArgumentParser(description="Run a model through hwcfg's weight cache.")
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="folder or name")
    parser.add_argument("--random", action="store_true", help="use a small random model")
    parser.add_argument(
        "--no-check", action="store_true", help="skip the comparison, which loads the whole model"
    )
    args = parser.parse_args()

    if args.random:
        with tempfile.TemporaryDirectory() as folder:
            save_random_model(folder)
            generate(folder, [1, 2, 3], check=not args.no_check)
        return
    folder = args.model
    if not os.path.isdir(folder):
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode("The capital of France is")
    print(tokenizer.decode(generate(folder, prompt, check=not args.no_check)))


if __name__ == "__main__":
    main()
