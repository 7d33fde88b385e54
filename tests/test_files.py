import h5py
import numpy as np
import pytest
import scipy.io
import torch
from channels import AXES, cell
from hypothesis import given
from hypothesis import strategies as st

from fastcl.channel import Windows, load, readers

H = cell(users=4, times=12, blocks=3, tx=4, rx=2).numpy()
PAPER = H.transpose(1, 4, 2, 3, 0)


def save_v73(path, name, array):
    """MATLAB's HDF5: a text header, reversed axes and a compound complex type."""
    compound = np.empty(array.T.shape, [("real", array.real.dtype), ("imag", array.real.dtype)])
    compound["real"], compound["imag"] = array.real.T, array.imag.T
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset(name, data=compound, compression="gzip")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save(path, **arrays):
    if path.stem == "v73":
        save_v73(path, *next(iter(arrays.items())))
    elif path.suffix == ".mat":
        scipy.io.savemat(path, arrays, do_compression=True)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".npy":
        np.save(path, *arrays.values())
    elif path.suffix == ".pt":
        torch.save({name: torch.tensor(array) for name, array in arrays.items()}, path)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


FILES = ["v7.mat", "v73.mat", "a.npy", "a.npz", "a.pt", "a.h5"]


def assert_is(trace, expected=H):
    assert trace.h.dtype == torch.complex64
    assert np.array_equal(trace.h.numpy(), expected)


@pytest.mark.parametrize("name", FILES)
@given(order=st.permutations(range(5)), fortran=st.booleans(), slab=st.sampled_from([100, 2**20]))
def test_any_order_of_axes_in_any_file(tmp_path, monkeypatch, name, order, fortran, slab):
    monkeypatch.setattr(readers, "SLAB_BYTES", slab * 8)
    array = H.transpose(order).copy("F" if fortran else "C")
    axes = ",".join(AXES.split(",")[axis] for axis in order)
    assert_is(load(save(tmp_path / name, H=array), axes))


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
def test_the_paper_s_files_need_no_axes_and_lose_their_padding(tmp_path, name):
    padded = np.concatenate([PAPER, np.zeros_like(PAPER[:7])]).astype(np.complex128)
    trace = load(save(tmp_path / name, channel_matrix=padded))
    assert_is(trace)
    assert trace.padded == 7
    assert_is(load(save(tmp_path / name, channel_matrix=PAPER[..., 0])), H[:1])


@pytest.mark.parametrize("name", ["v7.mat", "a.npz", "a.pt", "a.h5"])
@pytest.mark.parametrize("pair", [("H_real", "H_imag"), ("I", "Q"), ("reH", None), ("Hre", "Him")])
def test_integer_parts_in_two_variables(tmp_path, name, pair):
    counts = np.round(H * 1e9)
    arrays = {pair[0]: counts.real.astype(np.int16), pair[1] or "b": counts.imag.astype(np.int16)}
    path = save(tmp_path / name, **arrays, carrier=np.array([5e9]))
    assert_is(load(path, AXES, None if pair[1] else "reH,b"), counts)


def test_part_axes_merged_axes_and_arrays():
    assert_is(load(np.stack([H.real, H.imag], 2), "user,time,part,block,tx,rx"))
    split = H.reshape(2, 2, 12, 3, 2, 2, 2).transpose(0, 4, 2, 1, 3, 5, 6)[:, None]
    assert_is(load(split, "user, _, tx, time, user, block, tx, rx"))
    assert_is(load(torch.tensor(H.conj(), requires_grad=True).conj(), AXES))
    assert_is(load(H[0, :, :, 0, 0], "time,block"), H[:1, :, :, :1, :1])


def test_a_struct_or_a_cell_is_searched(tmp_path):
    cells = np.empty(2, object)
    cells[:] = ["note", H]
    for wrapped, variable in (({"H": H, "fc": 5e9}, "sim/H"), (cells, "sim/1")):
        path = save(tmp_path / "a.mat", sim=wrapped)
        assert_is(load(path, AXES))
        assert_is(load(path, AXES, variable))


def test_bad_snapshots_are_counted_and_never_enter_a_window():
    h = H.copy()
    h[0, 3] = 0
    h[1, 5, 0, 0, 0] = np.nan
    h[2, 8:] = h[2, 7]
    trace = load(h, AXES)
    assert trace.excluded() == {"padded": 0, "zero": 1, "non_finite": 1, "frozen": 4}
    windows = Windows(trace, "all", window=3, all_blocks=True)
    assert len(windows) == 5 + 5 + 5 + 9
    cuts = torch.cat(windows.cut(0, len(windows), None), 1).flatten(2)
    assert cuts.isfinite().all()
    assert cuts.any(2).all()
    assert (cuts[:, 1:] != cuts[:, :-1]).any(2).all()


@pytest.mark.parametrize(
    ("arrays", "axes", "variable", "message"),
    [
        ({"H": H}, None, None, r"\[4, 12, 3, 4, 2\].*--axes user,time,block,tx,rx"),
        ({"H": H}, "user,time", None, "must name its 5 axes"),
        ({"H": H}, "user,time,freq,tx,rx", None, "'freq'"),
        ({"H": H}, "user,time,_,tx,rx", None, "must have size 1"),
        ({"H": H}, AXES, "G", r"'G'.*holds H \[4"),
        ({"up": H, "down": H}, AXES, None, "--variable: up .*, down"),
        ({"H": abs(H)}, AXES, None, "phase is missing"),
        ({"H": 0 * H}, AXES, None, "every snapshot is zero"),
        ({"H": H.astype(complex) * 1e60}, AXES, None, "too large"),
        ({"H": np.array([{}], object)}, AXES, None, "no numeric array"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, arrays, axes, variable, message):
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        load(save(tmp_path / "a.npz", **arrays), axes, variable)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.95])
def test_a_cut_file_is_named_as_such(tmp_path, name, fraction):
    path = save(tmp_path / name, H=H)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name}: .*cut short or damaged"):
        load(path, AXES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_a_corrupted_file_loads_or_gets_a_clear_error(tmp_path, name):
    path, generator = save(tmp_path / name, H=H), np.random.default_rng(0)
    clean, refused = np.frombuffer(path.read_bytes(), np.uint8), 0
    for trial in range(60):
        damaged = clean.copy()
        places = generator.integers(0, len(clean) if trial % 2 else 900, 6)  # Headers come first.
        damaged[places] = generator.integers(0, 256, 6)
        path.write_bytes(damaged.tobytes())
        try:
            load(path, AXES)
        except (ValueError, MemoryError) as error:
            refused += name in str(error) or pytest.fail(str(error))
    assert refused > 0


def test_a_file_that_cannot_fit_is_refused_from_its_header(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("H", (10**6, 10**4, 18, 8, 2), np.complex64, chunks=True)
    with pytest.raises(MemoryError, match=r"needs 23,040\.00 GB"):
        load(tmp_path / "a.h5", AXES)


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "axes", "variable"),
    [
        ("big_endian_fortran.npy", AXES, None),
        ("with_metadata.npz", AXES, None),
        ("in_struct.mat", AXES, None),
        ("PAPER_DOUBLE.MAT", None, None),
        ("paper_v73_padded.mat", None, None),
        ("one_user.mat", None, None),
        ("real_imag_first.npy", "user,part,time,block,tx,rx", None),
        ("dict.pt", "user,rx,tx,time,block", None),
        ("nested.h5", "user,_,rx,_,tx,time,block", None),
        ("two_candidates.mat", AXES, "H_dl"),
    ],
)
def test_files_as_people_save_them(shared, name, axes, variable):
    clean = np.load(shared / "forms" / "clean.npy")
    assert_is(load(shared / "forms" / name, axes, variable), clean[: 1 if "one" in name else 3])


@pytest.mark.shared
def test_people_s_bad_files(shared):
    for name, message in [
        ("two_candidates.mat", "H_ul.*H_dl"),
        ("magnitudes.npy", "phase is missing"),
        ("truncated.mat", "truncated.mat.*cut short or damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(shared / "forms" / name, AXES)
    valid = load(shared / "forms" / "gaps.npy", AXES).valid
    assert (~valid).nonzero().tolist() == [[1, 20], [1, 21], [1, 22], [1, 23], [2, 7]]
