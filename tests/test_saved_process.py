"""One process, written as an image and woken in another sandbox."""

import subprocess

import backends
import pytest
from saved_images import Save, seal

HANDLES = """
import asyncio, concurrent.futures, mmap, multiprocessing, os, queue, select, signal, socket
import sqlite3, subprocess, sys, tempfile, threading, time

squares = (n * n for n in range(99)); next(squares)
os.makedirs("inner/lib"); os.chdir("inner"); os.umask(0o27); sys.path.append(os.path.abspath("lib"))
open("lib/later.py", "w").write("word = 'imported'")

open("text", "w").write("abcdefgh"); reader = open("text", "rb", buffering=0); reader.read(1)
log = open("log", "w"); log.write("a"); log.flush()
gone = open("gone", "w+b", buffering=0); gone.write(b"12345678"); gone.seek(1); os.remove("gone")
odd = open(b"caf\\xe9", "w+b", buffering=0); odd.write(b"12345678"); odd.seek(1)
named = tempfile.NamedTemporaryFile(); named.write(b"temporary"); named.flush()
memory = os.memfd_create("notes"); os.write(memory, b"in memory"); view = mmap.mmap(memory, 9)
shared = mmap.mmap(-1, 1 << 20); shared[70000:70002] = b"hi"
with open("mapped", "w+b") as file:
    file.truncate(8); mapped = mmap.mmap(file.fileno(), 8)
plain, logged = sqlite3.connect("plain.db"), sqlite3.connect("logged.db")
logged.execute("pragma journal_mode = wal")
for db in plain, logged:
    db.executescript("create table t (n); insert into t values (0)")

pipe = os.pipe(); os.write(pipe[1], b"pqrs")
counter = os.eventfd(5, os.EFD_SEMAPHORE); poller = select.epoll(); poller.register(counter)
near, far = socket.socketpair(); far.send(b"wxyz")
lock = multiprocessing.Lock()
caught = []; signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))

jobs, answers = asyncio.Queue(), asyncio.Queue()
async def double():
    while True:
        answers.put_nowait(2 * await jobs.get())
task = asyncio.create_task(double()); await asyncio.sleep(0)
pool = concurrent.futures.ThreadPoolExecutor(1); worker = pool.submit(threading.get_ident).result()
"""

USE = """
for db in plain, logged:
    db.execute("insert into t values (1)"); db.commit()
rows = [sqlite3.connect(name).execute("select count(*) from t").fetchone()[0]
        for name in ("plain.db", "logged.db")]
log.write("b"); log.flush(); mapped[0] += 1; view[0] += 1; os.kill(os.getpid(), signal.SIGUSR1)
jobs.put_nowait(21)
import later
with lock:
    print(next(squares), reader.read(1), gone.read(1), odd.read(1), open("log").read(), rows)
print(os.read(pipe[0], 1), near.recv(1), len(poller.poll(0)), os.eventfd_read(counter), len(caught))
print(open("mapped", "rb").read(1), os.pread(memory, 9, 0), shared[70000:70002])
print(await answers.get(), pool.submit(threading.get_ident).result() == worker, later.word)
print(open(os.path.join(tempfile.gettempdir(), os.path.basename(named.name))).read(), oct(os.umask(0o27)))
print(subprocess.check_output([sys.executable, "-c", "print(end='child')"]), os.path.isdir(os.environ["HOME"]))
"""

SAME_EACH_TIME = ["42 True imported", "temporary 0o27", "b'child' True"]

# A thread for each way in which Python waits with a deadline, and a task. Each is due in an hour.
TIMERS = """
import asyncio, contextlib, queue, threading, time
def get():
    with contextlib.suppress(queue.Empty):
        queue.SimpleQueue().get(timeout=3600)
waits = [get, lambda: time.sleep(3600), lambda: threading.Event().wait(3600),
         lambda: asyncio.run(asyncio.sleep(3600)), lambda: threading.Event().wait(86400)]
threads = [threading.Thread(target=wait, daemon=True) for wait in waits]
for thread in threads:
    thread.start()
task = asyncio.create_task(asyncio.sleep(3600)); await asyncio.sleep(0)

def states():
    texts = [open(f"/proc/self/task/{thread.native_id}/status").read() for thread in threads]
    return [("(sleeping)" in text, text.partition("voluntary_ctxt")[2]) for text in texts]
# One that waits for the GIL is woken as this lets go of it.
earlier = None
while earlier != (earlier := states()) or not all(is_asleep for is_asleep, _ in earlier):
    time.sleep(0.05)
"""


@pytest.fixture(scope="module", params=["local", "landlock", "docker"])
def backend(request, tmp_path_factory):
    with backends.set_up(request.param, tmp_path_factory) as backend:
        yield backend


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(launch, store):
    return lambda *flags: launch("--session-store", store, *flags)


def resumed(agent, other=None):
    """Saves the session, and has it resumed in a new sandbox, of this server or another."""
    agent.ok("save_session", name="work")
    return (other or agent).ok("resume_session", name="work").text


def test_handles_threads_and_tasks_go_on_through_two_resumes(backend):
    flags = ["--session-store", backend.new_folder() / "store"]
    with backend.connect(*flags) as agent:
        agent.run(HANDLES)
        agent.ok("save_session", name="work")
    with backend.connect(*flags) as agent:
        report = agent.ok("resume_session", name="work").text
        assert "closed" not in report, report
        assert agent.run(USE).splitlines() == [
            "1 b'b' b'2' b'2' ab [2, 2]",
            "b'p' b'w' 1 1 1",
            "b'\\x01' b'jn memory' b'hi'",
            *SAME_EACH_TIME,
        ]
        assert "closed" not in resumed(agent)
        agent.crash("next(squares)")
        assert agent.run(USE).splitlines() == [
            "4 b'c' b'3' b'3' abb [3, 3]",
            "b'q' b'x' 1 1 2",
            "b'\\x02' b'kn memory' b'hi'",
            *SAME_EACH_TIME,
        ]


def test_native_thread_pools_go_on_and_a_second_save_is_small(start, store):
    def stored():
        return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())

    agent = start()
    agent.run("import numpy as np, polars as pl\na = np.random.default_rng(1).random(5_000_000)")
    use = "pl.DataFrame({'a': a}).group_by(pl.col('a') > 0.5).len()['len'].sort().to_list(), "
    use += "round((a[:90000].reshape(300, 300) @ a[:90000].reshape(300, 300)).sum())"
    expected = agent.run(use)
    agent.ok("save_session", name="first")
    first = stored()
    agent.run("x = 1")
    resumed(agent)
    assert stored() - first < first * 0.05
    assert agent.run(use) == expected


@pytest.mark.parametrize("change", ["upgraded", "removed"])
def test_a_library_is_kept_as_it_was_mapped(start, workspace, change):
    def build(answer):
        source = f"static int calls; int answer(void) {{ return {answer} + ++calls; }}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", workspace / "new.so"]
        subprocess.run(command, input=source, text=True, check=True)
        (workspace / "new.so").replace(workspace / "library.so")

    build(100)
    agent = start()
    assert agent.run("import ctypes; lib = ctypes.CDLL('./library.so'); lib.answer()") == "101"
    agent.ok("save_session", name="work")
    build(200) if change == "upgraded" else (workspace / "library.so").unlink()
    agent.ok("resume_session", name="work")
    assert agent.run("lib.answer()") == "102"
    resumed(agent)
    assert agent.run("lib.answer()") == "103"


def test_files_that_changed_meanwhile_are_reported_and_never_read_wrong(start, workspace):
    for name in ["read", "written", "mapped", "same"]:
        (workspace / name).write_text("old text")
    agent = start()
    agent.run(
        "import mmap, os, socket\nread, written, same = open('read'), open('written', 'r+'), open('same')\n"
        "mapped = mmap.mmap(os.open('mapped', os.O_RDONLY), 0, access=mmap.ACCESS_READ)\n"
        "server = socket.create_server(('127.0.0.1', 0)); client = socket.create_connection(server.getsockname())\n"
        "os.mkdir('folder'); os.chdir('folder')"
    )
    agent.ok("save_session", name="work")
    for name in ["read", "written"]:
        (workspace / "new").write_text("a longer, newer text")
        (workspace / "new").replace(workspace / name)
    (workspace / "mapped").unlink()
    (workspace / "folder").rmdir()
    report = agent.ok("resume_session", name="work").text
    for loss in ["read is closed", "written has changed", "mapped", "folder is closed", "port"]:
        assert loss in report, report
    assert "Bad file descriptor" in agent.fail("read.read()")
    assert "Bad file descriptor" in agent.fail("os.write(written.fileno(), b'x')")
    assert agent.run("same.read(), client.recv(1)") == "('old text', b'')"
    assert agent.run("socket.create_connection(server.getsockname()).close()") == ""
    assert (workspace / "written").read_text() == "a longer, newer text"


def test_memory_keeps_its_protection_its_guards_and_its_zeros(start):
    agent = start()
    agent.run(
        "import ctypes, mmap, os\nlibc = ctypes.CDLL(None); pipe = os.pipe()\n"
        "m = mmap.mmap(-1, 4 << 12, flags=mmap.MAP_PRIVATE); m[:] = b'x' * len(m)\n"
        "page = lambda n: ctypes.byref(ctypes.c_char.from_buffer(m, n << 12))\n"
        "can_read = lambda: [libc.write(pipe[1], page(n), 1) == 1 for n in range(4)]\n"
        # MADV_GUARD_INSTALL, where Linux has it.
        "libc.madvise(page(1), 4096, 102); libc.mprotect(page(2), 4096, 0)\n"
        "before = can_read()"
    )
    resumed(agent)
    assert agent.run("can_read() == before, before[2]") == "(True, False)"
    agent.run("libc.mprotect(page(2), 4096, 3); m.madvise(mmap.MADV_DONTNEED, 3 << 12, 4096)")
    assert agent.run("m[0], m[2 << 12], m[3 << 12]") == "(120, 120, 0)"
    # The stack and the heap must still grow.
    agent.run("import json; nest = json.loads('[' * 900 + ']' * 900)")
    assert agent.run("len([bytes(5000) for _ in range(20000)])") == "20000"


def test_the_monotonic_clock_of_a_sandbox_does_not_count_from_the_boot(agent):
    start = agent.run("import time; time.gmtime(time.time() - time.monotonic() + 3600)[:3]")
    assert start == "(2026, 1, 1)"


def test_a_wait_whose_deadline_passes_while_it_is_frozen_ends(agent):
    agent.run(
        "import contextlib, queue, threading, time\nrounds = 0\n"
        "def wait(empty=queue.SimpleQueue()):\n"
        "    global rounds\n"
        "    while True:\n"
        "        with contextlib.suppress(queue.Empty): empty.get(timeout=0.05)\n"
        "        rounds += 1\n"
        "threading.Thread(target=wait, daemon=True).start()"
    )
    agent.crash("time.sleep(0.1)")
    agent.run("seen = rounds\nwhile rounds == seen: time.sleep(0.01)", timeout=60)


def test_a_save_from_another_linux_and_boot_keeps_its_clocks_and_timers(start, store):
    agent = start()
    agent.run(TIMERS)
    agent.ok("save_session", name="work")
    save = Save(store)
    manifest = save.manifest()
    # With other areas, it is not this Linux's vDSO.
    manifest["vdso"]["areas"][0][0] = "[vvar_of_old]"
    # Each deadline now lies two hours nearer to the save.
    manifest["clocks"]["monotonic"] += 7200 * 10**9
    save.replace_image(seal(manifest))
    agent.ok("resume_session", name="work")
    agent.run("await task\nfor thread in threads[:-1]: thread.join()", timeout=60)
    check = "import ctypes, os; libc = ctypes.CDLL(None)\n"
    check += "abs(libc.time(0) - time.time()) < 600, libc.sched_getcpu() in os.sched_getaffinity(0)"
    assert agent.run(f"{check}, threads[-1].is_alive()") == "(True, True, True)"
    resumed(agent)
    assert agent.run(f"{check}, threads[-1].is_alive()") == "(True, True, True)"


def test_a_bad_image_is_refused_by_its_cause_and_changes_nothing(start, store):
    agent = start()
    agent.run("x = 'saved'")
    agent.ok("save_session", name="work")
    agent.run("x = 'present'")
    save = Save(store)
    good, processor = save.manifest(), save.manifest()["processor"]
    first, *others = good["areas"]
    kernel = good["surroundings"] | {"commands": 99}
    cases = [
        (b"\x7fELF and so on", "is not one of takeback's"),
        (save.image[:-1], "is cut off"),
        (save.image.replace(b'"entry":', b'"entry": '), "is damaged"),
        (seal(good | {"areas": [first, first, *others]}), "is damaged"),
        (seal(good | {"descriptors": [[0, {"kept": 7}]]}), "is damaged"),
        (seal(good, version=99), "version 99 of the format"),
        (seal(good | {"seam": 99}), "version 99 of the snapshot library"),
        (seal(good | {"surroundings": kernel}), "version 99 of the kernel"),
        (seal(good | {"processor": processor | {"architecture": "vax"}}), "saved on vax"),
        (seal(good | {"processor": processor | {"page_size": 16384}}), "pages of 16384 bytes"),
        (seal(good | {"processor": processor | {"features": ["avx9"]}}), "lacks avx9"),
        (seal(good | {"entry": first["range"]["start"]}), "the process ended"),
    ]
    for image, cause in cases:
        save.replace_image(image)
        assert cause in agent.error("resume_session", name="work")
        assert agent.run("x") == "'present'"
    save.replace_image(save.image)
    agent.ok("resume_session", name="work")
    assert agent.run("x") == "'saved'"
