"""Builds the indexes that the search tests compare on, with diskannpy, and keeps its answers beside them.

diskannpy needs Python 3.11 and numpy 1.25, so it runs in an environment of its own. Everything is kept in .cache, and
is built again only when this file changes.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CACHE = Path(__file__).resolve().parent.parent / ".cache"
INDEXES, ENVIRONMENT = CACHE / "indexes", CACHE / "diskannpy"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERIES, K, COMPLEXITIES, BEAM_WIDTH = 200, 10, (10, 20, 50), 4


class Recipe(NamedTuple):
    points: int
    dims: int
    dtype: str
    metric: str
    code_bytes: int
    degree: int = 32
    build_gib: float = 1


RECIPES = {
    "float32": Recipe(4000, 128, "float32", "l2", 32),
    "int8": Recipe(4000, 100, "int8", "l2", 25),
    # An odd width, so that neighbours lie at every alignment.
    "uint8": Recipe(4000, 33, "uint8", "l2", 12, degree=24),
    "products": Recipe(4000, 48, "float32", "mips", 16),
    # Each node spans two sectors.
    "wide": Recipe(600, 1100, "float32", "l2", 64, degree=16),
    # Too little memory for one graph, so that it has an entry point for each shard.
    "sharded": Recipe(6000, 32, "float32", "l2", 8, degree=48, build_gib=0.002),
    "sentences": Recipe(2000, 384, "float32", "l2", 48),
}


def clustered(recipe: Recipe) -> Any:
    random, count = np.random.default_rng(recipe.dims), recipe.points + QUERIES
    latent = random.normal(size=(20, 16))[random.integers(20, size=count)] + random.normal(size=(count, 16))
    vectors = latent @ random.normal(size=(16, recipe.dims)) / 4 + random.normal(size=(count, recipe.dims)) / 4
    if recipe.dtype != "float32":
        limits = np.iinfo(recipe.dtype)
        vectors = np.clip(np.rint(vectors * 30) + (limits.min + limits.max + 1) // 2, limits.min, limits.max)
    return vectors.astype(recipe.dtype)


def embedded_sentences(count: int) -> Any:
    """Of sentences from the language reference that comes with Python."""
    from pydoc_data.topics import topics

    import torch
    import transformers

    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(
        {text for text in re.split(r"(?<=\.) ", prose) if 25 <= len(text) <= 240}, key=lambda s: (len(s), s)
    )
    if len(sentences) < count:
        sys.exit(f"this Python's reference has only {len(sentences)} sentences, and {count} are needed")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    parts = []
    for first in range(0, count, 100):
        tokens = tokenizer(sentences[first : first + 100], padding=True, return_tensors="pt")
        with torch.inference_mode():
            summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        parts.append(torch.nn.functional.normalize(summed).numpy())
    return np.random.default_rng(0).permutation(np.concatenate(parts)[:count])


def build(folder: Path, recipe: Recipe) -> None:
    """Runs in diskannpy's environment."""
    import diskannpy

    diskannpy.build_disk_index(
        np.load(folder / "points.npy"),
        recipe.metric,
        str(folder),
        complexity=64,
        graph_degree=recipe.degree,
        search_memory_maximum=recipe.points * (recipe.code_bytes + 0.5) / 2**30,
        build_memory_maximum=recipe.build_gib,
        num_threads=2,
    )
    # It hangs when it is opened with one thread.
    index = diskannpy.StaticDiskIndex(str(folder), num_threads=2, num_nodes_to_cache=0)
    queries = np.load(folder / "queries.npy")
    answers = {str(size): index.batch_search(queries, K, size, 2, BEAM_WIDTH).identifiers for size in COMPLEXITIES}
    for leftover in [*folder.glob("ann_vectors.bin"), *folder.glob("ann_sample_*"), *folder.glob("ann_mem.index*")]:
        leftover.unlink()
    np.savez(folder / "answers.npz", **answers)


def diskannpy_python() -> Path:
    python = ENVIRONMENT / "bin/python"
    if python.exists() and subprocess.run([python, "-c", "import diskannpy"], check=False).returncode == 0:
        return python
    base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    if not base or os.uname().machine != "x86_64":
        print("Tests that compare with diskannpy will skip: it needs Python 3.11 on x86-64.", file=sys.stderr)
        sys.exit(0)
    subprocess.run([base, "-m", "venv", "--clear", ENVIRONMENT], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "diskannpy==0.7.0"], check=True)
    return python


def main() -> None:
    stamp = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    for name, recipe in RECIPES.items():
        folder = INDEXES / name
        if (folder / "stamp").exists() and (folder / "stamp").read_text() == stamp:
            continue
        python = diskannpy_python()
        try:
            vectors = embedded_sentences(recipe.points + QUERIES) if name == "sentences" else clustered(recipe)
        except (ModuleNotFoundError, OSError) as error:  # the latter where the model cannot be fetched
            print(f"Tests on sentence embeddings will skip: {error}.", file=sys.stderr)
            continue
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        np.save(folder / "points.npy", vectors[QUERIES:])
        np.save(folder / "queries.npy", vectors[:QUERIES])
        ended = subprocess.run([python, __file__, name], capture_output=True, text=True, timeout=600, check=False)
        if ended.returncode:
            sys.exit(f"diskannpy failed to build {folder}:\n{ended.stdout[-2000:]}{ended.stderr}")
        (folder / "stamp").write_text(stamp)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        build(INDEXES / sys.argv[1], RECIPES[sys.argv[1]])
    else:
        main()
