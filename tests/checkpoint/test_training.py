"""Training that is killed and resumed, and saves that are killed or find the disk full."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

from processes import run

torch = pytest.importorskip("torch", reason="needs torch")
import torch.distributed.checkpoint as dcp  # noqa: E402

from gpusluice.torch import StorageReader, StorageWriter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def losses_of(folder, ranks, part):
    command = [sys.executable, Path(__file__).with_name("training.py"), folder]
    started = [
        subprocess.Popen([*command, str(rank), str(ranks), part], stdout=subprocess.PIPE) for rank in range(ranks)
    ]
    try:
        return [json.loads(each.communicate(timeout=100)[0].splitlines()[-1]) for each in started][0]  # noqa: RUF015
    finally:
        for each in started:
            each.kill()


@pytest.mark.timeout(300)
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(tmp_path):
    unbroken = losses_of(tmp_path, 2, "first")
    assert losses_of(tmp_path, 2, "resume") == [unbroken] * 6
    assert losses_of(tmp_path, 1, "resume") == [pytest.approx(unbroken, rel=1e-5)] * 6


def state_at(step):
    # Larger tensors would wake torch's threads, which a forked child lacks.
    return {"step": step, **{str(number): torch.full((30_000,), float(step)) for number in range(12)}}


def stored_step(folder):
    steps = []
    for reader in (StorageReader, dcp.FileSystemReader):
        dcp.load(state := state_at(-1), storage_reader=reader(folder))
        torch.testing.assert_close(state, state_at(state["step"]))
        steps.append(state["step"])
    assert steps[0] == steps[1]
    return steps[0]


def test_a_save_that_is_killed_leaves_the_old_checkpoint_or_the_new(tmp_path):
    # In a new process, since torch cannot plan a save in the forked child of one that has started CUDA.
    run("import sys, checkpoint.test_training as it; it.kill_saves(sys.argv[1])", tmp_path, timeout=110)


def kill_saves(folder):
    dcp.save(state_at(0), storage_writer=StorageWriter(folder))
    rng, step = random.Random(0), 0
    for _ in range(25):
        saved, report = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for later in range(step + 1, step + 1000):
                    dcp.save(state_at(later), storage_writer=StorageWriter(folder))
                    os.write(report, b".")
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(report)
        with open(saved, "rb") as reports:
            started = time.monotonic()
            assert reports.read(1)
            time.sleep(rng.random() * min(time.monotonic() - started, 0.2))
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            ended = step + 1 + len(reports.read())
        step = stored_step(folder)
        assert step in (ended, ended + 1)


@pytest.mark.parametrize("room", [0, 5000, 1 << 20])
@pytest.mark.parametrize("is_metadata_larger", [False, True])
def test_a_save_without_room_leaves_the_old_checkpoint(tmp_path, room, is_metadata_larger):
    dcp.save(state_at(0), storage_writer=StorageWriter(tmp_path))
    state = {"x" * (2 << 20): torch.ones(1)} if is_metadata_larger else state_at(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(dcp.CheckpointException) as failure:
            dcp.save(state, storage_writer=StorageWriter(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in str(failure.value)
    assert stored_step(tmp_path) == 0


def test_saves_into_a_disk_that_fills_leave_the_last_one_that_fitted(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', tmp_path]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    program = """if True:
        import os, sys
        from checkpoint.test_training import StorageWriter, dcp, state_at, stored_step

        saved, failures = None, 0
        for step in range(1, 60):
            try:
                dcp.save(state_at(step), storage_writer=StorageWriter(sys.argv[1]))
                saved = step
            except dcp.CheckpointException as error:
                assert "No space left" in str(error)
                failures += 1
            assert stored_step(sys.argv[1]) == saved
            with open(f"{sys.argv[1]}/ballast", "ab", buffering=0) as ballast:
                ballast.write(bytes(24_000 * (failures < 3)))
        assert failures > 2
    """
    subprocess.run(
        [*mount, sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[1], check=True, timeout=100
    )
