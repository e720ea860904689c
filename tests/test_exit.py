"""Work that is pending when a process ends is finished, and a failure that nobody saw fails the exit status."""

import numpy as np
import pytest

import gpusluice as gs
from frameworks import same
from processes import run

FAILING = {
    "kept": "file = gs.open('short'); job = file.read_into_async(bytearray(9))",
    "dropped": "gs.open('short').read_into_async(bytearray(9))",
    "leaked": "ctypes.pythonapi.Py_IncRef(ctypes.py_object(gs.open('short').read_into_async(bytearray(9))))",
    "too large": "limit_files(); gs.open('out', 'w').write_async(bytes(9000))",
    "put": "store = gs.KvStore('kv', block_bytes=9, policy=ONLY_ODIRECT); store.put_async([b'a'], bytes(9))",
    "slow put": "store = gs.KvStore('kv', block_bytes=9, policy=NO_CPU); store.put_async([b'a'], bytes(9))",
}
PRELUDE = """
import atexit, ctypes, multiprocessing, os, resource, sys, gpusluice as gs
os.chdir(sys.argv[1])
open("short", "w").write("abc")
ONLY_ODIRECT = {"exclude": {"routes_other_than": ["odirect"]}}
NO_CPU = {"exclude": {"cpu_seconds_per_gb_above": 0.001}}
def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
"""


def in_child(method, statement):
    return f"""
child = multiprocessing.get_context({method!r}).Process(target=exec, args=[{PRELUDE + statement!r}, {{}}])
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("case", FAILING)
@pytest.mark.parametrize("start", [None, "fork"])
def test_a_failure_that_nobody_saw_is_printed_once_and_fails_the_exit_status(tmp_path, case, start):
    program = FAILING[case] + "\nprint('buffered output')"
    ended = run(PRELUDE + (in_child(start, program) if start else program), tmp_path, status=1)
    assert (ended.stdout, ended.stderr.count("gpusluice: ")) == ("buffered output\n", 1), ended.stderr


def test_the_programs_own_failing_status_stands(tmp_path):
    assert "nobody asked" in run(PRELUDE + FAILING["kept"] + "\nsys.exit(7)", tmp_path, status=7).stderr


def test_a_failure_that_the_last_exit_handler_sees_is_the_programs_to_judge(tmp_path):
    program = f"""
import atexit, contextlib
def ask():
    with contextlib.suppress(EOFError):
        job.wait()
atexit.register(ask)
{PRELUDE}
{FAILING["kept"]}
"""
    assert run(program, tmp_path).stderr == ""


def test_a_forked_child_does_not_fail_for_its_parents_job(tmp_path):
    program = f"""{PRELUDE}
{FAILING["kept"]}
while not job.done():
    pass
if not (child := os.fork()):
    sys.exit(0)
print(os.waitpid(child, 0)[1])
"""
    ended = run(program, tmp_path, status=1)
    assert (ended.stdout, ended.stderr.count("gpusluice: ")) == ("0\n", 1)


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_a_multiprocessing_child_finishes_its_jobs_and_saves(tmp_path, path, data, start):
    work = f"""
import numpy as np
data = np.fromfile({str(path)!r}, np.uint8)
sys.kept = gs.open("out", "w"), gs.KvStore("kv", block_bytes=len(data))
for copy in range(4):
    sys.kept[0].write_async(data, copy * len(data))
sys.kept[1].put_async([b"key"], data)
gs.checkpoint.save_file({{"data": data}}, "saved.safetensors", background=True)
"""
    assert run(PRELUDE + in_child(start, work), tmp_path).stderr == ""
    assert same(np.fromfile(tmp_path / "out", np.uint8), np.tile(data, 4))
    assert (tmp_path / "saved.safetensors").read_bytes().endswith(data.tobytes())
    with gs.KvStore(tmp_path / "kv") as store:
        assert store.get([b"key"], block := np.zeros_like(data)) == [True]
    assert same(block, data)


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_a_multiprocessing_childs_table_stays_open_for_its_other_threads(tmp_path, start):
    np.save(tmp_path / "table.npy", np.zeros((4, 4)))
    work = """
import threading, numpy as np
table = gs.Table("table.npy", device="cpu", mode="r+")
def scatter():
    threading.main_thread().join()
    table[1] = np.ones(4)
threading.Thread(target=scatter).start()
"""
    assert run(PRELUDE + in_child(start, work), tmp_path).stderr == ""
    assert np.load(tmp_path / "table.npy").sum() == 4


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_a_child_whose_main_module_imports_gpusluice_writes_its_table_back(tmp_path, start):
    (program := tmp_path / "main.py").write_text(f"""
import multiprocessing, sys, numpy as np, gpusluice as gs
def write():
    sys.kept = gs.Table.create({str(tmp_path / "table.npy")!r}, (4, 4), "f4", device="cpu")
    sys.kept[1] = np.ones(4, "f4")
if __name__ == "__main__":
    multiprocessing.get_context({start!r}).Process(target=write).start()
""")
    assert run(program).stderr == ""
    assert np.load(tmp_path / "table.npy").sum() == 4


POOL = """
import multiprocessing, os, re, signal, sys, time, warnings, numpy as np, gpusluice as gs

warnings.filterwarnings("ignore", "This process .* is multi-threaded")

def write(folder):
    sys.kept = gs.Table.create(f"{folder}/{os.getpid()}.npy", (4, 4), "f4", device="cpu")
    sys.kept[1] = np.ones(4, "f4")

def status_of_a_terminated_child():
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, b"ready")
        time.sleep(30)
        os._exit(0)
    os.read(reader, 1)
    os.kill(child, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def announce(folder, action):
    open(f"{folder}/busy", "w").close()
    eval(action)

if __name__ == "__main__":
    folder, start, action = sys.argv[1:]
    with multiprocessing.get_context(start).Pool(1, write, [folder]) as pool:
        assert pool.apply(status_of_a_terminated_child) == -signal.SIGTERM
        pool.apply_async(announce, [folder, action])
        while not os.path.exists(f"{folder}/busy"):
            time.sleep(0.01)
        time.sleep(0.5 * ("re." in action))
"""


def leave_a_pool(folder, start, action):
    (program := folder / "pool.py").write_text(POOL)
    assert run(program, folder, start, action).stderr == ""
    return [np.load(table).sum() for table in folder.glob("*.npy")]


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("action", ["None", "time.sleep(300)"], ids=["idle", "busy"])
def test_leaving_a_pool_keeps_its_workers_scatters(tmp_path, start, action):
    assert leave_a_pool(tmp_path, start, action) == [4]


@pytest.mark.parametrize(
    "start_job",
    [
        "gs.write_many([('out', data)], background=True)",
        "gs.open('out', 'w').write(data, background=True)",
        "gs.open('out', 'w').write_async(data)",
        "gs.checkpoint.save_file({'data': data}, 'out', background=True)",
    ],
)
def test_leaving_a_pool_lets_its_workers_jobs_end(tmp_path, start_job):
    program = f"""{PRELUDE}
import numpy as np, time
def work():
    data = np.full(64 << 20, 7, np.uint8)
    {start_job}
    started.set()
    time.sleep(300)
started = multiprocessing.Event()
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(work)
    started.wait()
"""
    assert run(program, tmp_path).stderr == ""
    assert (tmp_path / "out").read_bytes().endswith(bytes([7]) * (64 << 20))


def test_a_worker_that_never_lets_go_of_the_interpreter_still_ends(tmp_path):
    assert len(leave_a_pool(tmp_path, "fork", "re.match('(a+)+b', 'a' * 99)")) == 1


@pytest.mark.parametrize("store", ["scatter", "save"])
def test_what_a_failed_read_left_unfilled_is_not_stored(tmp_path, store):
    (tmp_path / "short").write_bytes(b"abc")
    np.save(tmp_path / "table.npy", np.ones((3, 8)))
    row = np.zeros((1, 8))
    with gs.Table(tmp_path / "table.npy", mode="r+", device="cpu") as table, gs.open(tmp_path / "short") as file:
        job = file.read_into_async(row)
        stores = {
            "scatter": lambda: table.scatter(np.array([1]), row),
            "save": lambda: gs.checkpoint.save_file({"a": row}, tmp_path / "a.safetensors", background=True),
        }
        with pytest.raises(OSError, match="a read before it on the stream failed"):
            stores[store]()
        with pytest.raises(EOFError):
            job.wait()
    assert np.load(tmp_path / "table.npy").all()
    assert not (tmp_path / "a.safetensors").exists()


def test_opening_for_writing_waits_for_a_lease_to_be_given_back(tmp_path):
    (path := tmp_path / "leased").write_bytes(b"abc")
    program = """
        import fcntl, os, signal, sys, gpusluice as gs
        from concurrent.futures import ThreadPoolExecutor
        holder = os.open(sys.argv[1], os.O_RDONLY)
        fcntl.fcntl(holder, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        opening = ThreadPoolExecutor().submit(gs.open, sys.argv[1], "r+")
        while fcntl.fcntl(holder, fcntl.F_GETLEASE) != fcntl.F_UNLCK:
            pass
        os.close(holder)
        opening.result().close()
    """
    run(program, path)
