"""Detect whether a file is still being written."""

import fcntl
import os
import signal
import sys
import time
from functools import lru_cache
from pathlib import Path

# An open file that is unchanged for this long is processed, so that it does not block later files.
WRITER_TIMEOUT_SECONDS = 3600
# On other file systems a lease does not detect writers on other hosts.
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}


def get_idle_seconds(change_time: float, now: float) -> float:
    """Return the seconds from `change_time` to `now`, both Unix times.

    After the clock is stepped back, or on a file server whose clock is ahead, `change_time` is in the future.
    The monotonic time since this process first observed it is then a lower bound.
    """
    return max(now - change_time, -_get_first_seen_time(change_time) + time.monotonic())


@lru_cache(maxsize=4096)
def _get_first_seen_time(change_time: float) -> float:
    return time.monotonic()


def is_open_for_writing(path: Path) -> bool | None:
    """Return whether any process has `path` open for writing, or None if that cannot be determined.

    Linux refuses a read lease on such a file. Leases work only on local files that this user owns.
    """
    if sys.platform != "linux" or path.is_symlink():
        return None
    try:
        with path.open("rb") as file:
            if _get_file_system_type(os.fstat(file.fileno()).st_dev) not in _LOCAL_FILE_SYSTEMS:
                return None
            # A writer that opens the file during the lease raises this signal. The default, SIGIO, is fatal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _get_file_system_type(device_id: int) -> str | None:
    device_number = f"{os.major(device_id)}:{os.minor(device_id)}"
    for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if mount.split()[2] == device_number:
            return mount.partition(" - ")[2].split()[0]
    return None
