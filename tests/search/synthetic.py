"""Small indexes written without DiskANN, for cases that it does not build on request, and answers to compare with."""

import struct
from pathlib import Path

import numpy as np

SECTOR = 4096


def distances(queries, points, metric):
    """In float64, with less nearer under every metric."""
    queries, points = queries.astype(float), points.astype(float)
    products = queries @ points.T
    if metric == "mips":
        return -products
    own, theirs = (queries**2).sum(1)[:, None], (points**2).sum(1)
    return own + theirs - 2 * products if metric == "l2" else 1 - products / np.sqrt(own * theirs)


def recall(ids, all_distances):
    """The share of the ids that are no farther than the true k-th, so that ties count either way."""
    k = ids.shape[1]
    assert all(len(set(row)) == k for row in ids.tolist())
    kth = np.partition(all_distances, k - 1, axis=1)[:, k - 1 : k]
    return ((np.take_along_axis(all_distances, ids.astype(int), 1) <= kth) & (ids >= 0)).mean()


def matrix(array):
    return struct.pack("<II", *array.shape) + array.tobytes()


def vectors(count, dims, dtype="float32", seed=0):
    """Whole numbers, so that float32 makes no rounding error in a distance."""
    low = {"float32": -100, "int8": -100, "uint8": 50}[dtype]
    return np.random.default_rng(seed).integers(low, low + 200, (count, dims)).astype(dtype)


class Index:
    """Each point leads to some of its nearest, and to some at random. Change the fields, then `write`."""

    def __init__(self, points, chunks, degree=12, metric="l2", seed=0):
        random, (count, dims) = np.random.default_rng(seed), points.shape
        self.points, self.degree, self.metric = points, degree, metric
        self.entries, self.frozen, self.associated, self.sector, self.has_metadata = [0], None, None, SECTOR, True
        nearest = np.argsort(distances(points, points, "l2"))[:, 1 : degree // 2 + 1]
        self.neighbours = [
            [*near, *random.integers(count, size=random.integers(1, degree // 2 + 1))] for near in nearest
        ]
        self.bounds = np.linspace(0, dims, chunks + 1).astype(np.uint32)
        self.pivots = points[random.integers(count, size=256)].astype(np.float32)
        self.parts = [slice(*pair) for pair in zip(self.bounds[:-1], self.bounds[1:], strict=True)]
        codes = [distances(points[:, part], self.pivots[:, part], "l2").argmin(1) for part in self.parts]
        self.codes = np.stack(codes, 1).astype(np.uint8)

    @property
    def node_bytes(self):
        return self.points[0].nbytes + 4 * (self.degree + 1) + (self.associated or 0)

    def address_of(self, node):
        if per := self.sector // self.node_bytes:
            return self.sector * (1 + node // per) + node % per * self.node_bytes
        return self.sector * (1 + node * -(-self.node_bytes // self.sector))

    def write(self, prefix):
        """As the C++ writer does, or as the Rust one if there is associated data, of however many bytes."""
        count, dims = self.points.shape
        size = -(-(self.address_of(count - 1) + self.node_bytes) // self.sector) * self.sector
        words = [count, dims, self.entries[0], self.node_bytes, self.sector // self.node_bytes]
        words += [self.frozen is not None, self.frozen or 0, 0, size]
        if self.associated is None:
            header = struct.pack("<II9Q", 9, 1, *words)
        else:
            header = struct.pack("<II11QII", 96, 1, *words, self.associated, self.sector, 1, 0)
        # Unused slots hold no valid id.
        nodes = bytearray(header.ljust(self.sector, b"\0").ljust(size, b"\xee"))
        for node, (point, neighbours) in enumerate(zip(self.points, self.neighbours, strict=True)):
            data = point.tobytes() + np.array([len(neighbours), *neighbours], np.uint32).tobytes()
            nodes[self.address_of(node) : self.address_of(node) + len(data)] = data
        centre = np.full((dims, 1), 3, np.float32)
        parts = [matrix(self.pivots - centre.T), matrix(centre), matrix(self.bounds[:, None])]
        offsets = np.cumsum([SECTOR, *map(len, parts)]).astype(np.uint64)
        files = {
            "disk.index": nodes,
            "pq_compressed.bin": matrix(self.codes),
            "pq_pivots.bin": matrix(offsets[:, None]).ljust(SECTOR, b"\0") + b"".join(parts),
        }
        if self.has_metadata:
            kinds = (
                ["float32", "int8", "uint8"].index(self.points.dtype.name),
                ["l2", "mips", "cosine"].index(self.metric),
            )
            files["metadata.bin"] = struct.pack("<4Q", *kinds, count, dims)
        if len(self.entries) > 1:
            files["disk.index_medoids.bin"] = matrix(np.array(self.entries, np.uint32)[:, None])
        for name, data in files.items():
            Path(f"{prefix}_{name}").write_bytes(data)
        return prefix

    def search(self, query, k, complexity, beam_width):
        """The textbook beam search under L2, with a set of visited points: its answers, and how many nodes it read."""
        decoded = np.hstack([self.pivots[self.codes[:, chunk], part] for chunk, part in enumerate(self.parts)])
        estimate, exact = (distances(query[None], points, "l2")[0] for points in (decoded, self.points))
        candidates, visited, read, fresh = [], set(), set(), set(self.entries)
        while True:
            visited |= fresh
            candidates = sorted([*candidates, *fresh], key=lambda point: (estimate[point], point))[:complexity]
            beam = [point for point in candidates if point not in read][:beam_width]
            if not beam:
                return sorted(read, key=lambda point: (exact[point], point))[:k], len(read)
            read |= set(beam)
            fresh = {neighbour for point in beam for neighbour in self.neighbours[point]} - visited
