"""One writer at a time for a folder. A dead writer's lock holds nobody up."""

import contextlib
import errno
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from transformer_jax.errors import UserError
from transformer_jax.files import generation, is_remote, write_if_unchanged

_HEARTBEAT_SECONDS = 5.0


class Busy(UserError):
    def __init__(self, folder: epath.Path) -> None:
        super().__init__(f"Another process is at work in {folder}.", "Wait for it, stop it, or use another folder.")


@contextlib.contextmanager
def lease(folder: epath.Path, heartbeat: float = _HEARTBEAT_SECONDS) -> Iterator[None]:
    """For places without file locks. The holder keeps changing a file, so one that stays the same is abandoned."""
    path, holder, done = folder / ".lease", uuid.uuid4().hex, threading.Event()

    def content() -> str:
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    seen, before = generation(path) if is_remote(path) else "", content()
    for _ in range(30 if before else 0):
        time.sleep(heartbeat / 10)
        if not (now := content()):
            seen = seen and "0"
            break
        if now != before:
            raise Busy(folder)
    if is_remote(path):
        write_if_unchanged(path, holder, seen)
    else:
        path.write_text(holder)
        time.sleep(heartbeat / 2)  # Of two that start together, the later write wins.
    if content() != holder:
        raise Busy(folder)

    def beat() -> None:
        while not done.wait(heartbeat):
            with contextlib.suppress(Exception):  # A failure of the network must not end the heartbeat.
                path.write_text(f"{holder} {time.time()}")

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    """Makes the folder, and holds it. The system drops a file lock when its process dies."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file.", "Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if is_remote(folder):
            stack.enter_context(lease(folder))
        else:
            file = stack.enter_context(open(folder / ".lock", "a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(folder) from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                stack.enter_context(lease(folder))
        yield
