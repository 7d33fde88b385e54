"""How much memory the machine has to give."""

from pathlib import Path

import psutil


def available_memory() -> int:
    """Bytes of main memory, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        return min(available, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return available


def require_memory(needed: int, purpose: str) -> None:
    if needed > (available := available_memory()):
        raise MemoryError(
            f"{purpose} needs {size(needed)} of memory, and {size(available)} is available"
        )


def size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
