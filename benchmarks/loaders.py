"""The peers that load safetensors, each as its documentation shows. All give tensors that outlive the file."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.rig import Rig

Loader = Callable[[str], dict[str, Any]]


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        print(f"{name} cannot be used: {error}", flush=True)
        return None


def reference(rig: Rig) -> Any:
    return module("safetensors.torch" if rig.on_gpu else "safetensors.numpy")


def safetensors(rig: Rig) -> Loader | None:
    if not (library := reference(rig)):
        return None
    return partial(library.load_file, **({"device": "cuda:0"} if rig.on_gpu else {}))


def instanttensor(rig: Rig, backend: str) -> Loader | None:
    def load(path: str) -> dict[str, Any]:
        with library.safe_open(path, "pt", "cuda:0", backend=library.Backend[backend]) as file:
            return dict(file.tensors())

    return load if rig.on_gpu and (library := module("instanttensor")) else None


def fastsafetensors(rig: Rig) -> Loader | None:
    def load(path: str) -> dict[str, Any]:
        with library.fastsafe_open([path], device="cuda:0", nogds=True) as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}

    return load if rig.on_gpu and (library := module("fastsafetensors")) else None


def runai(rig: Rig) -> Loader | None:
    def load(path: str) -> dict[str, Any]:
        with library.SafetensorsStreamer() as streamer:
            # Each tensor is copied to the GPU at once, so the streamer may reuse its host buffer.
            streamer.stream_file(path, owned=False)
            return {name: tensor.to("cuda:0") for name, tensor in streamer.get_tensors()}

    return load if rig.on_gpu and (library := module("runai_model_streamer")) else None
