"""Our writer and reader against torch's, and damage."""

import io
import random
import subprocess
import sys

import pytest

import gpusluice as gs

torch = pytest.importorskip("torch", reason="needs torch")
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint._extension import StreamTransformExtension  # noqa: E402
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

from gpusluice.torch import StorageReader, StorageWriter, _archives, _chunks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
WRITERS = {"ours": StorageWriter, "torch's": dcp.FileSystemWriter}
READERS = {"ours": StorageReader, "torch's": dcp.FileSystemReader}
torch.serialization.add_safe_globals([TwoTensor])


def varied(seed, device):
    generator = torch.Generator().manual_seed(seed)

    def values(*shape, dtype=torch.float32):
        return (torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None) * 9).to(
            device, dtype
        )

    dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.complex128]
    return {
        **{str(dtype): values(3, 5, dtype=dtype) for dtype in dtypes},
        "large": values(700, 1001),
        "scalar": values(),
        "empty": values(0, 3),
        "transposed": values(4, 6).t(),
        "sliced": values(9, 8)[2:7, 1::2],
        "conjugate": values(3, dtype=torch.complex64).conj(),
        "wrapper": TwoTensor(values(4), values(4)),
        "nested": {"step": seed, "pair": (seed, "text"), "list": [values(2), values(1)]},
    }


def described(value):
    if isinstance(value, TwoTensor):
        return described([value.a, value.b])
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict | list):
        return {key: described(item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))}
    return value


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("writer", [*WRITERS, "ours, in the background"])
def test_each_reader_loads_what_each_writer_saves(tmp_path, device, writer, reader):
    saved, loaded = varied(0, device), varied(1, device)
    if writer in WRITERS:
        if writer == "torch's" and device == "cuda":
            # Its copier cannot take every kind of tensor off a GPU.
            saved = varied(0, "cpu")
        dcp.save(saved, storage_writer=WRITERS[writer](tmp_path))
    else:
        saving = dcp.async_save(changing := varied(0, device), storage_writer=StorageWriter(tmp_path))
        changing["large"].zero_()
        changing["nested"]["list"].clear()
        saving.result()
    loaded["large"], saved["large"] = loaded["large"].half(), saved["large"].half()
    dcp.load(loaded, storage_reader=(used := READERS[reader](tmp_path)))
    assert described(loaded) == described(saved)
    if reader == "ours":
        assert 0 < used.receipt().framework_bytes < 20_000 < 700 * 1001 * 4 < used.receipt().bytes
        assert used.receipt().device["kind"] == device


def test_torchs_tools_read_it_without_gpusluice(tmp_path):
    state = {"weight": torch.randn(600, 600), "step": 3}
    dcp.save(state, storage_writer=StorageWriter(tmp_path / "saved"))
    program = """if True:
        import sys
        sys.modules["gpusluice"] = None
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
        dcp_to_torch_save("saved", "whole.pt")
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=100)
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt"), state, rtol=0, atol=0)


def test_a_transformed_stream_goes_through_torch(tmp_path):
    class Reversed(StreamTransformExtension):
        registry_name = staticmethod(lambda: "reversed")
        from_descriptor = staticmethod(lambda version: Reversed())

        def get_descriptor(self):
            return "reversed/1"

        def transform_from(self, stream):
            return io.BytesIO(stream.read(-1)[::-1])

        def transform_to(self, stream):
            return type(
                "Reversing",
                (io.BytesIO,),
                {"close": lambda own: stream.write(own.getvalue()[::-1]) and None, "__del__": lambda own: None},
            )()

    dcp.save({"a": torch.arange(9.0)}, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=[Reversed()]))
    (reader := StorageReader(tmp_path)).transforms.extension_registry.register(Reversed)
    dcp.load(state := {"a": torch.zeros(9)}, storage_reader=reader)
    assert state["a"].tolist() == list(range(9))
    assert reader.receipt().framework_bytes == reader.receipt().bytes > 0


class Part(torch.Tensor):
    """A rank's box of a larger tensor, as a DTensor shows itself to the planner."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, whole, starts, local):
        part = torch.Tensor._make_subclass(cls, torch.empty(whole))
        part.starts, part.local = starts, local
        return part

    def __create_write_items__(self, *_):
        raise NotImplementedError

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size(self.starts), self.local.shape)]

    def __get_tensor_shard__(self, _):
        return self.local


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (_archives, _chunks):
        monkeypatch.setattr(module, "PIECE_BYTES", 256)
    monkeypatch.setattr(_chunks, "DETOUR_BYTES", 1000)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("source", [*WRITERS, "Hugging Face"])
def test_any_box_loads_and_a_flipped_bit_in_it_is_found(tmp_path, device, source):
    truth = torch.arange(9 * 11 * 13.0).reshape(9, 11, 13)
    if source in WRITERS:
        stored = truth.permute(2, 0, 1).contiguous().permute(1, 2, 0) if source == "torch's" else truth
        dcp.save({"weight": stored}, storage_writer=WRITERS[source](tmp_path))
    else:
        gs.checkpoint.save_file({"other": truth, "weight": truth}, tmp_path, max_shard_size=9000)
    for seed in range(40):
        rng = random.Random(seed)
        cuts = [
            sorted(rng.sample(range(size + 1), 2)) if dim <= seed % 3 else (0, size)
            for dim, size in enumerate(truth.shape)
        ]
        expected = truth[tuple(slice(*cut) for cut in cuts)].to(rng.choice([torch.float32, torch.float64]))
        local = torch.zeros(expected.shape, dtype=expected.dtype, device=device)
        state = {"weight": Part(truth.shape, [start for start, _ in cuts], local)}
        dcp.load(state, storage_reader=(reader := StorageReader(tmp_path)))
        assert torch.equal(local.cpu(), expected)
        assert (
            seed % 3
            or reader.receipt().bytes <= expected.numel() * 4 + (512 if expected.itemsize == 4 else 6000)
            or source == "torch's"
        )
        if source == "ours":
            (file,) = tmp_path.glob("*.distcp")
            sound, damaged = file.read_bytes(), bytearray(file.read_bytes())
            damaged[sound.index(truth.numpy().tobytes()) + 4 * int(rng.choice(expected.flatten()))] ^= 1
            file.write_bytes(damaged)
            with pytest.raises(dcp.CheckpointException, match=f"tensor 'weight' is damaged.*{file.name}"):
                dcp.load(state, storage_reader=StorageReader(tmp_path))
            file.write_bytes(sound)


def test_a_damaged_object_and_a_short_file_are_named(tmp_path):
    dcp.save({"weight": torch.ones(999), "note": "a long text"}, storage_writer=StorageWriter(tmp_path))
    (file,) = tmp_path.glob("*.distcp")
    for damaged, words in [(file.read_bytes().replace(b"long", b"lung"), "'note' is damaged"), (b"PK", "lacks tensor")]:
        file.write_bytes(damaged)
        with pytest.raises(dcp.CheckpointException, match=f"{words}.*{file.name}"):
            dcp.load({"weight": torch.ones(999), "note": ""}, storage_reader=StorageReader(tmp_path))


def test_checksums_are_the_documented_sum(device):
    def expected(data):
        total = 0
        for index in range(0, len(data), 8):
            word = (int.from_bytes(data[index : index + 8], "little") + (index // 8 + 1) * 0x9E3779B97F4A7C15) % 2**64
            word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
            total += word ^ word >> 31
        return (total % 2**64).to_bytes(8, "little")

    samples, piece = [random.Random(size).randbytes(size) for size in (5, 0, 200_003, 8)], 70_001
    tensors = [torch.tensor(list(sample), dtype=torch.uint8, device=device) for sample in samples]
    wanted = [b"".join(expected(sample[at : at + piece]) for at in range(0, len(sample), piece)) for sample in samples]
    assert gs._native.checksums(tensors, piece) == wanted


def test_a_sparse_coo_tensor_is_never_left_unloaded(tmp_path):
    sparse = torch.eye(3).to_sparse()
    with pytest.raises(dcp.CheckpointException, match="sparse COO"):
        dcp.save({"a": sparse}, storage_writer=StorageWriter(tmp_path))
    dcp.save({"a": 5 * torch.eye(3)}, storage_writer=StorageWriter(tmp_path))
    with pytest.raises(dcp.CheckpointException):
        dcp.load({"a": sparse}, storage_reader=StorageReader(tmp_path))
