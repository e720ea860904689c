"""The trainable Embedding beside torch's own, and the Dataset."""

from contextlib import nullcontext

import numpy as np
import pytest

import gpusluice as gs
from frameworks import require_gpu
from processes import run

torch = pytest.importorskip("torch", reason="needs torch")
from gpusluice.torch import Dataset, Embedding  # noqa: E402


def loss_of(embedding, ids):
    """The same call twice, which a compiler could merge."""
    return ((embedding(ids) + embedding(ids)).sin().sum() + embedding(ids[0]).square().sum()) / 7


def batches(steps, device):
    return [torch.randint(40, (6, 9), generator=torch.Generator().manual_seed(step)).to(device) for step in steps]


def trained_by_torch(rows, optimizer, steps):
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(rows), freeze=False, padding_idx=3)
    sgd, sums = torch.optim.SGD(theirs.parameters(), lr=0.1), torch.zeros(len(rows), 1)
    for ids in batches(steps, "cpu"):
        sgd.zero_grad()
        loss_of(theirs, ids).backward()
        if optimizer == "adagrad":
            sums += theirs.weight.grad.square().mean(1, keepdim=True)
            theirs.weight.grad /= sums.sqrt() + 1e-10
        sgd.step()
    return theirs.weight.detach().numpy()


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_learns_as_torchs_own_does_and_resumes(file, rows, device, optimizer, backend):
    torch.compiler.reset()
    loss = torch.compile(loss_of, fullgraph=True, backend=backend) if backend else loss_of
    for steps in (range(3), range(3, 5)):
        with Embedding(file, 3, freeze=False, optimizer=optimizer, lr=0.1, device=device, cache="4KiB") as ours:
            for ids in batches(steps, device):
                loss(ours, ids).backward()
                ours.step()
            ours.flush()
            np.testing.assert_allclose(np.load(file), trained_by_torch(rows, optimizer, range(steps.stop)), atol=2e-5)
    assert np.array_equal(np.load(file)[40:], rows[40:])


def test_adagrad_over_rows_of_one_is_torchs(tmp_path):
    theirs = torch.nn.Embedding.from_pretrained(torch.rand(40, 1), freeze=False)
    np.save(tmp_path / "w.npy", theirs.weight.detach())
    adagrad = torch.optim.Adagrad(theirs.parameters(), lr=0.1)
    with Embedding(tmp_path / "w.npy", freeze=False, optimizer="adagrad", lr=0.1) as ours:
        for ids in batches(range(4), "cpu"):
            for embedding, optimizer in [(theirs, adagrad), (ours, ours)]:
                loss_of(embedding, ids).backward()
                optimizer.step()
                optimizer.zero_grad()
    np.testing.assert_allclose(np.load(tmp_path / "w.npy"), theirs.weight.detach(), atol=1e-5)


@pytest.mark.parametrize("clips", [False, True])
def test_a_scaler_and_clipping_treat_it_as_an_optimizer(file, rows, device, clips):
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(rows, device=device), freeze=False)
    sgd = torch.optim.SGD(theirs.parameters(), lr=0.1)
    with Embedding(file, freeze=False, lr=0.1, device=device) as ours:
        for embedding, optimizer in [(theirs, sgd), (ours, ours)]:
            scaler = torch.amp.GradScaler(device)
            for ids, factor in zip(batches(range(4), device), [1, float("inf"), 1, 1], strict=True):
                sgd.zero_grad()
                optimizer.param_groups[0]["lr"] *= 0.9
                scaler.scale(loss_of(embedding, ids) * factor).backward()
                if clips:
                    parameters = optimizer.param_groups[0]["params"]
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(parameters, 0.5)
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 2**15
    assert not np.array_equal(np.load(file), rows)
    np.testing.assert_allclose(np.load(file), theirs.weight.detach().cpu(), atol=2e-5)


def test_only_a_backward_pass_and_a_step_change_rows(file, rows):
    with Embedding(file, freeze=False) as embedding:
        embedding(torch.tensor([1])).sum().backward()
        embedding.zero_grad()
        embedding(torch.tensor([2]))
        embedding.step()
    assert np.array_equal(np.load(file), rows)
    with gs.Table(file) as table, pytest.raises(ValueError, match=r'"r\+"'):
        Embedding(table, freeze=False)
    with Embedding(file) as frozen:
        compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")(torch.tensor([4]))
        assert (compiled.requires_grad, compiled.tolist()) == (False, rows[[4]].tolist())
        with pytest.raises(RuntimeError, match="frozen"):
            frozen.step()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
def test_a_loader_gives_what_it_gives_of_tensors(file, rows, tmp_path, workers):
    np.save(tmp_path / "y.npy", labels := np.arange(500))
    ours = Dataset(file, tmp_path / "y.npy", device="cpu")
    theirs = torch.utils.data.TensorDataset(torch.tensor(rows), torch.tensor(labels))

    def epoch(data):
        loader = torch.utils.data.DataLoader(data, 64, True, num_workers=workers, generator=torch.Generator())
        return [[part.tolist() for part in batch] for batch in loader]

    assert epoch(ours) == epoch(theirs)
    assert [sample.tolist() for sample in Dataset(tmp_path / "y.npy")] == labels.tolist()
    assert ours[-1][1] == 499
    np.save(tmp_path / "short.npy", labels[1:])
    with pytest.raises(ValueError, match=r"short\.npy has 499"):
        Dataset(file, tmp_path / "short.npy")


def test_a_data_set_takes_the_indices_that_a_tensor_does(tmp_path):
    np.save(tmp_path / "y.npy", labels := np.arange(70_000))
    data = Dataset(tmp_path / "y.npy", device="cpu")
    for index in [labels < 2, np.array([-1], "i2"), np.array([7], "u2"), slice(2, 5), slice(0, 0), -3]:
        assert data[index].tolist() == labels[index].tolist()
    for wrong in [[True, False], [1.5], -70_001]:
        with pytest.raises(IndexError):
            data[wrong]


def test_a_loader_calls_the_transform_of_a_subclass(file, rows):
    class Doubled(Dataset):
        def __getitem__(self, index):
            row, label = super().__getitem__(index)
            return 2 * row, label

    batch, labels = next(iter(torch.utils.data.DataLoader(Doubled(file, np.arange(500), device="cpu"), 4)))
    assert (batch.tolist(), labels.tolist()) == ((2 * rows[:4]).tolist(), [0, 1, 2, 3])
    with pytest.raises(TypeError, match="one index"):
        Dataset(file)[3, 1]


def test_requires_grad_pauses_training(file, rows):
    with Embedding(file, freeze=False, lr=1) as ours:
        for row, is_trained in enumerate([False, True]):
            weight = torch.ones((), requires_grad=True)
            (weight * ours.requires_grad_(is_trained)(torch.tensor([row]))).sum().backward()
            ours.step()
    np.testing.assert_array_equal(np.load(file)[:2], [rows[0], rows[1] - 1])
    with Embedding(file) as frozen, pytest.raises(RuntimeError, match="freeze=False"):
        frozen.freeze = False


def test_a_half_table_that_is_cast_keeps_gradients_too_large_for_it(tmp_path):
    np.save(path := tmp_path / "half.npy", np.ones((2, 2), "f2"))
    with Embedding(path, freeze=False, lr=5e-6).float() as ours:
        (ours(torch.tensor([1])).sum() * 1e5).backward()
        ours.step()
    assert np.load(path).tolist() == [[1, 1], [0.5, 0.5]]
    with pytest.raises(ValueError, match="never converted"):
        Embedding(path, dtype=torch.bfloat16)


def test_a_new_table_does_not_inherit_a_deleted_ones_state(tmp_path):
    with gs.Table.create(path := tmp_path / "w.npy", (4, 2), "f4") as table:
        Embedding(table, freeze=False, optimizer="adagrad").close()
    path.unlink()
    with pytest.raises(FileExistsError, match=r"Adagrad.*w\.npy\.adagrad\.npy"):
        gs.Table.create(path, (4, 2), "f4")
    np.save(path, np.zeros((5, 2), "f4"))
    with pytest.raises(ValueError, match="start afresh"):
        Embedding(path, freeze=False, optimizer="adagrad")


@pytest.mark.parametrize("added", [0, 1], ids=["the same start", "other weights"])
def test_weights_that_are_saved_anew_do_not_resume_the_old_ones_state(file, rows, device, added):
    def train(**options):
        with Embedding(file, freeze=False, optimizer="adagrad", lr=1, device=device, **options) as embedding:
            embedding(torch.tensor([7], device=device)).sum().backward()
            embedding.step()
            embedding.table[[7]] = 2 * embedding.table[[7]]
            (0 * embedding(torch.tensor([9], device=device))).sum().backward()
            embedding.step()
        return np.load(file)[7]

    np.testing.assert_allclose(train(), first := 2 * (rows[7] - 1), atol=1e-5)
    np.testing.assert_allclose(train(), 2 * (first - 2**-0.5), atol=1e-5)
    np.save(file, rows + added)
    with pytest.raises(ValueError, match=r"does not match .* start afresh"):
        train()
    np.testing.assert_allclose(train(resume=True), 2 * (rows[7] + added - 3**-0.5), atol=1e-5)


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_state_resumes_after_an_exit_without_close_and_not_after_a_kill(file, ending):
    program = f"""
import os, sys, torch
from gpusluice.torch import Embedding
embedding = Embedding(sys.argv[1], freeze=False, optimizer="adagrad", device="cpu", cache="4KiB")
for flushes in (True, False):
    embedding(torch.arange(500)).sum().backward()
    embedding.step()
    flushes and embedding.flush()
{ending}
"""
    run(program, file)
    with nullcontext() if ending == "pass" else pytest.raises(ValueError, match="killed"):
        Embedding(file, freeze=False, optimizer="adagrad").close()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_and_any_number_of_compiled_embeddings_gather(file, rows):
    torch.compiler.reset()
    for row in range(12):
        with Embedding(file) as embedding:
            compiled = torch.compile(embedding, fullgraph=True, backend="aot_eager")
            for module in (compiled, torch.jit.trace(embedding, torch.tensor([40]))):
                assert module(torch.tensor([row])).tolist() == rows[[row]].tolist()


def test_a_step_waits_for_a_backward_pass_on_another_stream(file, rows):
    require_gpu()
    with Embedding(file, freeze=False, lr=1) as embedding:
        with torch.cuda.stream(torch.cuda.Stream()):
            loss = embedding(torch.tensor([1], device="cuda")).sum()
            torch.cuda._sleep(200_000_000)
            loss.backward()
        embedding.step()
    np.testing.assert_allclose(np.load(file)[1], rows[1] - 1, atol=1e-6)
