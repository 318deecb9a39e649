"""What `folder.py` needs of a file system, where Windows differs from the others."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


if sys.platform == "win32":
    import msvcrt

    def path_to_open_file(path: Path, descriptor: int) -> Path:
        """No one can move or replace a file that is open."""
        return path

    def flush(path: Path) -> None:
        """A folder cannot be opened, and a file is flushed only if it is open for writing."""
        if path.is_file():
            with opened(path, os.O_RDWR) as descriptor:
                os.fsync(descriptor)

    @contextlib.contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Waits for whoever has the lock. It ends with its process."""
        file = folder / ".saving.lock"
        try:
            with opened(file, os.O_CREAT | os.O_RDWR) as descriptor:
                while not _lock_within_seconds(descriptor):
                    pass
                yield
        finally:
            # This fails while another process has it open, so all wait on the same file.
            with contextlib.suppress(OSError):
                file.unlink()

    def _lock_within_seconds(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
        except OSError as error:
            if error.errno != errno.EDEADLOCK:
                raise
            return False
        return True

else:
    import fcntl

    def path_to_open_file(path: Path, descriptor: int) -> Path:
        # On macOS, whoever opens the result shares the descriptor's position.
        os.lseek(descriptor, 0, os.SEEK_SET)
        return Path("/dev/fd", str(descriptor))

    def flush(path: Path) -> None:
        with opened(path) as descriptor:
            os.fsync(descriptor)

    @contextlib.contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Waits for whoever has the lock. It needs no file, and ends with its process."""
        with opened(folder) as descriptor, contextlib.ExitStack() as unlocking:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not do, if a process that was forked meanwhile has it open too.
                unlocking.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except OSError as error:
                # Some network file systems cannot lock a folder.
                if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            yield
