"""Stands between a Tidemill runtime and dask.distributed.

The runtime starts this as a client, with a socket as its standard input. Each order that comes is
one Dask task, which runs this same file on a worker: there it hands the order to a long-lived copy
of the user's executable, and returns the report. Orders and reports are bytes that it never reads.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import errno
import functools
import os
import platform
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any, NoReturn

# The text of this file, which whoever runs it has set.
SOURCE: str = globals()["SOURCE"]

# Dask sends functions as bytecode, which only the same Python can run, so they go as text.
CALL = """(
    scope := vars(__import__("distributed")).setdefault(name, {}),
    "IS_LOADED" in scope or exec(source, scope.update(SOURCE=source) or scope),
    scope[function](*arguments),
)[-1]"""

PIECE_BYTES = 16 << 20
EXECUTABLES_KEPT = 4
# What a Dask worker's own Python is left of its memory limit.
PYTHON_BYTES = 128 << 20
# How long the scheduler may be silent, and how long the cluster may have no worker.
SILENCE_SECONDS = 30
NO_WORKER_SECONDS = 600

# The client's name, the executable's hash, its system and processor, and its arguments.
Program = tuple[str, str, str, str, list[str]]


def share_of(memory_limit: int, threads: int) -> int:
    """The memory of each of a Dask worker's threads."""
    return max(memory_limit - PYTHON_BYTES, memory_limit // 2) // threads


# On a worker.


class Process:
    """A copy of the executable, which runs one order at a time and ends when its socket closes."""

    def __init__(
        self, worker: Any, path: Path, arguments: list[str], share: int, slot: int
    ) -> None:
        self.slot = slot
        self.socket, theirs = socket.socketpair()
        self.said: collections.deque[str] = collections.deque(maxlen=8)
        own = {
            "TIDEMILL_WORKER_OF": str(os.getpid()),
            "TIDEMILL_MEMORY_LIMIT": str(share),
            "TIDEMILL_SPILL_DIR": worker.local_directory,
        }
        with theirs:
            self.child = subprocess.Popen(
                ["tidemill-worker", *arguments],
                executable=path,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL if arguments else None,
                stderr=subprocess.PIPE,
                env=os.environ | own,
            )
        self.logger = threading.Thread(target=self.log, daemon=True)
        self.logger.start()

    def log(self) -> None:
        assert self.child.stderr
        with self.child.stderr as lines:
            for line in lines:
                self.said.append(line.decode(errors="replace").rstrip()[:500])
                os.write(2, line)
        self.child.wait()

    def read(self, count: int, task: Any) -> bytes:
        """Raises EOFError if the process ends, or Dask has cancelled the task."""
        found = bytearray()
        while len(found) < count:
            if ready(self.socket, 0.05):
                piece = self.socket.recv(min(count - len(found), 1 << 20))
                if not piece:
                    raise EOFError
                found += piece
            elif task.state == "cancelled":
                raise EOFError
        return bytes(found)

    def receive(self, task: Any) -> bytes:
        return self.read(int.from_bytes(self.read(8, task), "little"), task)

    def end(self) -> str:
        """Says how it ended."""
        self.socket.close()
        self.logger.join(1)
        self.child.kill()
        code = self.child.wait()
        how = f"signal: {-code}" if code < 0 else f"exit status: {code}"
        return f"ended ({how})" + "".join(f"\n{line}" for line in self.said)


def ready(channel: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


# Two tasks may load this file at once, and must find the same state.
LOCK: threading.Lock = globals().setdefault("LOCK", threading.Lock())
IDLE: dict[tuple[str, str], list[Process]] = globals().setdefault("IDLE", {})
SLOTS: dict[tuple[str, str], set[int]] = globals().setdefault("SLOTS", {})


def folder(worker: Any) -> Path:
    return Path(worker.local_directory, "tidemill")


def install(name: str, client: str, offset: int, piece: bytes) -> None:
    """Takes a piece of an executable. An empty one is its end."""
    path = Path(name)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f".{client}")
    with draft.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(piece)
    if not piece:
        draft.chmod(0o700)
        draft.replace(path)
        by_age = sorted(path.parent.glob("[!.]*"), key=lambda own: own.lstat().st_mtime)
        for old in by_age[:-EXECUTABLES_KEPT]:
            old.unlink(missing_ok=True)


def stop(client: str) -> None:
    with LOCK:
        places = [place for place in IDLE if place[1] == client]
        processes = [process for place in places for process in IDLE.pop(place)]
        for place in places:
            del SLOTS[place]
    for process in processes:
        process.socket.close()


def run(program: Program, share: int, key: str, order: bytes) -> tuple[bytes, bytes]:
    """Returns the kind and the body of the news, or `M` and where the executable is missing."""
    from distributed import get_worker
    from distributed.system import MEMORY_LIMIT

    worker = get_worker()
    client, digest, system, processor, arguments = program
    own = {"darwin": "macos"}.get(sys.platform, sys.platform)
    machine = {"arm64": "aarch64", "ppc64le": "powerpc64"}.get(
        platform.machine(), platform.machine()
    )
    if (own, machine) != (system, processor):
        found = f"{worker.address} is {own} on {machine}"
        why = f"the program is for {system} on {processor}, but {found}"
        return b"F", why.encode()

    task, path = worker.state.tasks[key], folder(worker) / digest
    with LOCK:
        idle = IDLE.setdefault((worker.address, client), [])
        slots = SLOTS.setdefault((worker.address, client), set())
        # One that has been idle for long has ended by itself.
        for ended in [process for process in idle if ready(process.socket, 0)]:
            idle.remove(ended)
            slots.discard(ended.slot)
            ended.end()
        process = idle.pop() if idle else None
        slot = process.slot if process else min(set(range(len(slots) + 1)) - slots)
        slots.add(slot)
    is_ready = process is not None
    try:
        if process is None:
            limit = worker.memory_manager.memory_limit or MEMORY_LIMIT
            share = min(share, share_of(limit, worker.state.nthreads))
            os.utime(path, follow_symlinks=False)
            process = Process(worker, path, arguments, share, slot)
            process.receive(task)
            is_ready = True
        process.socket.sendall(len(order).to_bytes(8, "little") + order)
        report = process.receive(task)
    except (EOFError, OSError) as error:
        how = process.end() if process else f"cannot be started: {error}"
        slots.discard(slot)
        # Another thread's child has the new file open for writing, until it runs its program.
        if not path.exists() or getattr(error, "errno", 0) == errno.ETXTBSY:
            return b"M", f"{worker.address} {path}".encode()
        if is_ready:
            return b"L", f"the process on {worker.address} {how}".encode()
        why = f"the program does not reach `worker_entry()` on {worker.address}: it {how}"
        return b"F", why.encode()
    idle.append(process)
    return b"D", f"{worker.address} {slot}\n".encode() + report


IS_LOADED = True


# In the client.


class Relay:
    def __init__(self, channel: socket.socket, arguments: list[str]) -> None:
        self.channel = channel
        self.address, self.threads, self.local_share, self.spill_dir, self.shelf = arguments[:5]
        self.executable, self.system, self.processor, *self.arguments = arguments[5:]
        self.name = uuid.uuid4().hex
        self.digest = ""
        self.client: Any = None
        self.size = (0, 0)
        self.manned = time.monotonic()
        self.orders: dict[int, asyncio.Task[None]] = {}
        self.shipping: dict[str, asyncio.Task[None]] = {}
        self.used: set[str] = set()

    def tell(self, kind: bytes, number: int, body: bytes) -> None:
        head = (9 + len(body)).to_bytes(8, "little") + kind + number.to_bytes(8, "little")
        with contextlib.suppress(OSError):
            self.channel.sendall(head + body)

    def fail(self, why: str, kind: bytes = b"X") -> NoReturn:
        self.tell(kind, 0, why.encode())
        self.exit()

    def exit(self) -> NoReturn:
        if not self.address:
            for child in (
                sys.modules["psutil"].Process().children() if "psutil" in sys.modules else []
            ):
                with contextlib.suppress(Exception):
                    child.kill()
                    child.wait(1)
            shutil.rmtree(Path(self.spill_dir, f".tidemill-{self.name}"), ignore_errors=True)
        os._exit(0)

    def call(self, function: str, *arguments: object) -> Any:
        """What calls one of this file's functions on a worker."""
        scope = {"source": SOURCE, "function": function, "arguments": arguments}
        return functools.partial(eval, CALL, scope | {"name": f"tidemill-{self.digest}"})

    async def start_local(self) -> Any:
        """A scheduler and a worker in this process, which let in only their own certificate."""
        from distributed import Scheduler, Security, Worker

        security = Security.temporary()
        place: dict[str, Any] = {
            "protocol": "tls",
            "host": "127.0.0.1",
            "port": 0,
            "security": security,
        }
        place |= {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        self.scheduler = await Scheduler(**place)
        threads = int(self.threads)
        self.worker = await Worker(
            self.scheduler.address,
            nthreads=threads,
            memory_limit=threads * int(self.local_share) + PYTHON_BYTES,
            local_directory=str(Path(self.spill_dir, f".tidemill-{self.name}")),
            **place,
        )
        folder(self.worker).mkdir(mode=0o700)
        (folder(self.worker) / self.digest).symlink_to(self.executable)
        return security

    async def connect(self) -> None:
        from distributed import Client

        security = None if self.address else await self.start_local()
        address = self.address or self.scheduler.address
        self.client = await Client(
            address, security=security, asynchronous=True, set_as_default=False
        )
        while not await self.measure():
            await asyncio.sleep(0.1)

    async def measure(self) -> bool:
        """Tells the runtime of any change in size. Returns whether there is a worker."""
        asking = self.client.scheduler.identity(n_workers=-1)
        workers = (await asyncio.wait_for(asking, SILENCE_SECONDS))["workers"].values()
        # A worker without a limit holds its processes to its machine's memory.
        shares = [
            share_of(own["memory_limit"] or own["nthreads"] << 31, own["nthreads"])
            for own in workers
        ]
        size = (sum(own["nthreads"] for own in workers), min(shares, default=0))
        if self.local_share:
            size = (size[0], int(self.local_share))
        if shares:
            self.manned = time.monotonic()
        elif time.monotonic() - self.manned > NO_WORKER_SECONDS:
            self.fail(f"it has had no worker for {NO_WORKER_SECONDS} s")
        if shares and size != self.size:
            self.size = size
            self.tell(b"S", size[0], str(size[1]).encode())
        return bool(shares)

    async def watch(self) -> None:
        try:
            await self.connect()
        except Exception as error:
            self.fail(f"{error} ({error.__cause__})" if error.__cause__ else str(error))
        asked = time.monotonic()
        with contextlib.suppress(Exception):
            while self.client.status == "running":
                await asyncio.sleep(0.1)
                if time.monotonic() - asked > 2:
                    await self.measure()
                    asked = time.monotonic()
        self.fail("its scheduler has gone, or no longer answers")

    async def ship(self, worker: str, path: str) -> None:
        with open(self.executable, "rb") as file:
            while True:
                offset, piece = file.tell(), file.read(PIECE_BYTES)
                await self.client.run(
                    self.call("install", path, self.name, offset, piece), workers=[worker]
                )
                if not piece:
                    return

    async def attempt(self, key: str, order: bytes) -> tuple[bytes, bytes]:
        from distributed import KilledWorker

        program = (self.name, self.digest, self.system, self.processor, self.arguments)
        future = self.client.submit(self.call("run", program, self.size[1], key, order), key=key)
        try:
            news: tuple[bytes, bytes] = await future
        except KilledWorker as error:
            last = error.last_worker.address
            return b"L", f"each Dask worker that ran it has died, the last at {last}".encode()
        finally:
            future.release()
        return news

    async def order(self, number: int, body: bytes) -> None:
        name, order = body.split(b"\n", 1)
        kind, news = b"F", b"the program cannot be copied to the workers"
        try:
            for turn in range(100):
                key = f"{name.decode()}-{self.name}{number:x}{turn:02x}"
                shipped = {worker for worker, task in self.shipping.items() if task.done()}
                found, said = await self.attempt(key, order)
                if found != b"M":
                    kind, news = found, said
                    break
                worker, path = said.decode().split(" ", 1)
                if worker not in self.shipping or worker in shipped:
                    self.shipping[worker] = asyncio.create_task(self.ship(worker, path))
                # If that worker is lost meanwhile, the order goes to another.
                await asyncio.wait([self.shipping[worker]], timeout=SILENCE_SECONDS)
                if self.shipping[worker].done() and (why := self.shipping[worker].exception()):
                    news = f"cannot copy the program to {worker}: {why}".encode()
        except BaseException as error:
            if number not in self.orders:
                return
            if self.client.status != "running":
                self.fail("its scheduler has gone, or no longer answers")
            news = f"Dask has failed to run it: {error!r}".encode()
        if kind == b"D":
            self.used.add(news.split(b" ", 1)[0].decode())
        self.orders.pop(number, None)
        self.tell(kind, number, news)

    async def serve(self) -> NoReturn:
        # Frames are sent whole and at once, so that they never mingle.
        frames: asyncio.Queue[bytes] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen() -> None:
            with self.channel.makefile("rb") as file, contextlib.suppress(OSError):
                while head := file.read(8):
                    loop.call_soon_threadsafe(
                        frames.put_nowait, file.read(int.from_bytes(head, "little"))
                    )
            loop.call_soon_threadsafe(frames.put_nowait, b"")

        threading.Thread(target=listen, daemon=True).start()
        watcher = None
        while (frame := await frames.get()) and frame[:1] != b"Q":
            kind, number, body = frame[:1], int.from_bytes(frame[1:9], "little"), frame[9:]
            if kind == b"H":
                self.digest = body.decode()
                watcher = asyncio.create_task(self.watch())
            elif kind == b"R":
                self.orders[number] = asyncio.create_task(self.order(number, body))
            elif number in self.orders:
                self.orders.pop(number).cancel()
        if watcher:
            watcher.cancel()
        with contextlib.suppress(Exception):
            stopping = self.client.run(
                self.call("stop", self.name), workers=[*self.used], on_error="ignore"
            )
            await asyncio.wait_for(stopping, 2)
        if not frame:
            # The program has died, or has ended without dropping its runtime.
            shutil.rmtree(self.shelf, ignore_errors=True)
        self.exit()


def main() -> NoReturn:
    relay = Relay(socket.socket(fileno=os.dup(0)), sys.argv[1:])
    # Dask does without these, and importing them takes longer than a small job.
    for name in ["bokeh", "jinja2", "numpy", "pandas", "pyarrow", "scipy"]:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        import distributed  # noqa: F401

        if not relay.address:
            import cryptography  # noqa: F401
    except ImportError as error:
        relay.fail(f"{sys.executable} has no module `{error.name}`", b"P")
    import logging
    import warnings

    warnings.simplefilter("ignore")
    logging.disable()
    asyncio.run(relay.serve())


if __name__ == "__main__":
    main()
