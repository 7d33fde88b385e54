"""The arrays in a file, listed from its headers and read a slab at a time."""

import functools
import itertools
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from fastcl.channel.resources import require_memory

SLAB_BYTES = 2**24
MAX_NESTING = 8

Slab = tuple[slice, ...]


@dataclass
class Stored:
    """An array that has not been read yet."""

    stored_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Slab], Any]  # Called for each slab, in order.
    transposed: bool = False  # Whether the file holds the writer's axes in reverse.
    chunks: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c" or self.part_fields is not None

    @property
    def part_fields(self) -> tuple[str, str] | None:
        """The real and imaginary fields of a compound type."""
        names = {name.lower(): name for name in self.dtype.names or ()}
        for pair in (("real", "imag"), ("re", "im"), ("r", "i"), ("i", "q")):
            if names.keys() == set(pair):
                return names[pair[0]], names[pair[1]]
        return None

    def slabs(self) -> Iterator[tuple[Slab, np.ndarray]]:
        """Pieces of the array in the writer's axes. Compressed chunks are never cut."""
        shape = self.stored_shape
        block = list(map(min, self.chunks or [1] * len(shape), shape))
        for axis in reversed(range(len(shape))):
            room = max(SLAB_BYTES // (self.dtype.itemsize * math.prod(block)), 1)
            block[axis] = min(shape[axis], block[axis] * room)
        for corner in itertools.product(*map(range, [0] * len(shape), shape, block)):
            slab = tuple(slice(a, min(a + n, size)) for a, n, size in zip(corner, block, shape))  # noqa: B905
            values = np.asarray(self.read(slab))
            yield (slab[::-1], values.T) if self.transposed else (slab, values)


Contents = dict[str, Stored]


def in_memory(array: Any) -> Stored:
    if isinstance(array, torch.Tensor):
        return _tensor(array, lambda: array)
    return Stored(array.shape, array.dtype, array.__getitem__)


@contextmanager
def open_file(path: Path, variable: str | None = None) -> Iterator[Contents]:
    """Lists every array. Whatever a library raises on a bad file becomes one clear error."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"its ending must be one of {', '.join(_READERS)}, got {path.suffix!r}")
    with open(path, "rb") as file:
        with _damage_explained():
            contents = reader(path, file, variable)
        for stored in contents.values():
            stored.read = _damage_explained()(stored.read)
        yield contents


@contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ValueError(
            f"the file is cut short or damaged, or is not what its ending says ({cause})"
        ) from error


def _read_mat(path: Path, file: IO[bytes], variable: str | None) -> Contents:
    import scipy.io

    if scipy.io.matlab.matfile_version(file)[0] == 2:
        return _read_hdf5(path, file, variable, transposed=True)
    shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file)}
    named = {name.strip().partition("/")[0] for name in (variable or "channel_matrix").split(",")}
    wanted = [*named, "fastcl_axes", "fastcl_format"] if named <= shapes.keys() else list(shapes)
    # SciPy reads a variable whole, as two real arrays and then a complex one.
    require_memory(16 * sum(math.prod(shapes.get(name, (0,))) for name in wanted), "reading it")
    found = scipy.io.loadmat(file, variable_names=wanted)
    return {name: in_memory(array) for name, array in _walk(found)}


def _read_hdf5(
    path: Path, file: IO[bytes], variable: str | None, transposed: bool = False
) -> Contents:
    import h5py

    contents = {}

    def visit(name: str, item: Any) -> None:
        # An external or virtual dataset would read from files that the user never named.
        if isinstance(item, h5py.Dataset) and item.shape and not (item.external or item.is_virtual):
            contents[name] = Stored(
                item.shape, item.dtype, item.__getitem__, transposed, item.chunks
            )

    h5py.File(file, "r").visititems(visit)
    return contents


def _read_npy(path: Path, file: IO[bytes], variable: str | None) -> Contents:
    return {path.stem: _npy_stream(file)}


def _read_npz(path: Path, file: IO[bytes], variable: str | None) -> Contents:
    archive = zipfile.ZipFile(file)
    names = (name for name in archive.namelist() if name.endswith(".npy"))
    return {name.removesuffix(".npy"): _npy_stream(archive.open(name)) for name in names}


def _npy_stream(stream: IO[bytes]) -> Stored:
    """``np.load`` reads a member of an archive whole, which would double the memory needed."""
    npy = np.lib.format
    version = npy.read_magic(stream)
    header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = header(stream)

    def read(slab: Slab) -> np.ndarray:
        sizes = [part.stop - part.start for part in slab]
        return np.frombuffer(stream.read(math.prod(sizes) * dtype.itemsize), dtype).reshape(sizes)

    return Stored(shape[::-1] if fortran else shape, dtype, read, transposed=fortran)


def _read_pt(path: Path, file: IO[bytes], variable: str | None) -> Contents:
    mapped = zipfile.is_zipfile(file)

    def load() -> dict[str, Any]:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        return dict(_walk({path.stem: found} if isinstance(found, torch.Tensor) else found))

    # Mapping the file anew for each slab lets go of the pages that were read.
    tensors = load if mapped else functools.cache(load)
    return {
        name: _tensor(tensor, lambda name=name: tensors()[name])  # type: ignore[misc]
        for name, tensor in tensors().items()
    }


def _tensor(tensor: torch.Tensor, fetch: Callable[[], torch.Tensor]) -> Stored:
    narrow = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
    dtype = narrow.get(tensor.dtype, tensor.dtype)
    return Stored(
        tuple(tensor.shape),
        torch.empty(0, dtype=dtype).numpy().dtype,
        lambda slab: fetch()[slab].to(dtype).numpy(force=True),
    )


def _walk(item: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The arrays inside dictionaries, lists, and MATLAB's structs and cells."""
    children: Any = ()
    if isinstance(item, Mapping):
        children = item.items()
    elif isinstance(item, list | tuple):
        children = enumerate(item)
    elif isinstance(item, np.ndarray) and item.dtype.hasobject:
        if not item.dtype.names:
            children = enumerate(item.ravel("F"))
        elif item.size == 1:
            children = ((name, item[name].item()) for name in item.dtype.names)
        else:
            children = enumerate(item.ravel("F")[:, None])
    elif isinstance(item, np.ndarray | torch.Tensor):
        yield "/".join(path), item
    for key, child in children if len(path) < MAX_NESTING else ():
        yield from _walk(child, (*path, str(key)))


_READERS: dict[str, Callable[[Path, IO[bytes], str | None], Contents]] = {
    ".mat": _read_mat,
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": _read_pt,
    ".pth": _read_pt,
    ".h5": _read_hdf5,
    ".hdf5": _read_hdf5,
}
