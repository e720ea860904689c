"""Stores a long prompt's KV cache, restores it in a new process, and generates the same tokens from it.

python examples/kv_cache.py FOLDER [--model NAME] [--tokens N]

Without --model it makes a Llama with random weights, a large one on a GPU. Every layer must attend to all tokens.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import gpusluice as gs

PAGE = 128  # tokens in a block
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The two processes must round alike, and cuDNN's attention does not promise that.
torch.backends.cuda.enable_cudnn_sdp(False)


def load_model(name: str | None) -> Any:
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE).eval()
    width, layers = (4096, 16) if DEVICE == "cuda" else (256, 2)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(1, width // 512),
        max_position_embeddings=1 << 17,
        # Wide enough that attention is sharp, so the tokens depend on the cache.
        initializer_range=2 / width**0.5,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def keys_of(model: Any, prompt: torch.Tensor) -> list[bytes]:
    """A block depends on the model and on every token up to its end. The last token is left, to be run."""
    chain = hashlib.sha256(f"{model.name_or_path} {model.config.to_json_string()}".encode())
    keys = []
    for page in prompt[0, : (prompt.shape[1] - 1) // PAGE * PAGE].reshape(-1, PAGE).cpu().numpy():
        chain.update(page.tobytes())
        keys.append(chain.digest())
    return keys


def step(model: Any, tokens: torch.Tensor, cache: Any = None) -> tuple[torch.Tensor, Any]:
    output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    return output.logits.argmax(-1), output.past_key_values


def generate(model: Any, token: torch.Tensor, cache: Any) -> list[int]:
    tokens = [int(token)]
    while len(tokens) < 16:
        token, cache = step(model, token, cache)
        tokens.append(int(token))
    return tokens


def paged(cache: Any) -> list[torch.Tensor]:
    """Each layer's keys and values, as [slot, head, token, feature]."""
    halves = [half[0] for layer in cache.layers for half in (layer.keys, layer.values)]
    return [half.unflatten(1, (-1, PAGE)).transpose(0, 1).contiguous() for half in halves]


def store_cache(model: Any, prompt: torch.Tensor, folder: str) -> list[int]:
    keys = keys_of(model, prompt)
    _, cache = step(model, prompt[:, : len(keys) * PAGE])
    layers = paged(cache)
    with gs.KvStore(folder, block_bytes=sum(layer[0].nbytes for layer in layers)) as store:
        store.put(keys, layers, slots=range(len(keys)))
    return generate(model, *step(model, prompt[:, len(keys) * PAGE :], cache))


def restore(model: Any, prompt: torch.Tensor, store: gs.KvStore, page: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
    keys = keys_of(model, prompt)
    keys = keys[: store.longest_prefix(keys)]
    layers = [half.new_empty(len(keys), *half.shape[1:]) for half in page]
    # The cache is of use up to the first block that fails its checksum.
    count = [*store.get(keys, layers, slots=range(len(keys))), False].index(False)
    halves = [layer[:count].transpose(0, 1).flatten(1, 2)[None] for layer in layers]
    cache = transformers.DynamicCache()
    for number in range(len(halves) // 2 if count else 0):
        cache.update(halves[2 * number], halves[2 * number + 1], number)
    return step(model, prompt[:, count * PAGE :], cache)


def timed(what: str, first_token: Callable[[], tuple[torch.Tensor, Any]]) -> tuple[torch.Tensor, Any]:
    first_token()[0].item()  # loads the kernels
    start = time.perf_counter()
    token, cache = first_token()
    token.item()
    print(f"first token, {what}: {(time.perf_counter() - start) * 1e3:.0f} ms")
    return token, cache


def restore_cache(model: Any, prompt: torch.Tensor, folder: str) -> list[int]:
    page = paged(step(model, prompt[:, :PAGE])[1])
    timed(f"recomputing {prompt.shape[1]} tokens", lambda: step(model, prompt))
    with gs.KvStore(folder) as store:
        token, cache = timed("restoring them", lambda: restore(model, prompt, store, page))
        print(store.receipt())
    return generate(model, token, cache)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=32_000 if DEVICE == "cuda" else 1000)
    parser.add_argument("--expect", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.tokens <= PAGE:
        parser.error(f"--tokens must be above {PAGE}")
    model = load_model(arguments.model)
    prompt = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=torch.manual_seed(1)).to(DEVICE)

    if arguments.expect is None:
        tokens = store_cache(model, prompt, arguments.folder)
        del model
        torch.cuda.empty_cache()
        sys.exit(subprocess.call([sys.executable, *sys.argv, "--expect", json.dumps(tokens)]))
    tokens = restore_cache(model, prompt, arguments.folder)
    if tokens != arguments.expect:
        sys.exit(f"the restored cache gave {tokens}, and the original {arguments.expect}")
    print(f"the same tokens in both processes: {tokens}")


if __name__ == "__main__":
    main()
