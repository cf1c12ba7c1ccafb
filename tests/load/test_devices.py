"""`device=`, on the CPU devices of PyTorch and JAX, and `report`."""

import functools
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest
from loading import fill, take

import collector
from collector import Dataset, SequenceLoader, transforms
from collector.samplers import Goals


def write(folder, sizes, seed=0):
    rng = np.random.default_rng(seed)
    with collector.Writer(folder, "parquet") as writer:
        for rows in sizes:
            acted = np.arange(rows) > 0
            writer.write(
                {
                    "image": rng.integers(0, 256, (rows, 20, 24, 3), np.uint8),
                    "depth": rng.integers(0, 2**16, (rows, 20, 24), np.uint16),
                    "observ": rng.standard_cauchy((rows, 4)).astype(np.float32) ** 3,
                    "action/arm": rng.normal(size=(rows, 4)).astype(np.float32) * acted[:, None],
                    "action/key": rng.integers(0, 3, rows) * acted,
                    "reward": rng.random(rows, np.float32) * acted,
                    "note": np.array(["text"] * rows),
                },
                terminated=rows % 2 == 0,
            )
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Dataset(write(tmp_path_factory.mktemp("robot"), [9, 30, 4, 221]))


@pytest.fixture(params=["torch", "jax"])
def device(request):
    library = pytest.importorskip(request.param)
    return "cpu" if request.param == "torch" else library.devices("cpu")[0]


def assert_like_host(device, found, expected):
    kind = sys.modules["torch"].Tensor if device == "cpu" else sys.modules["jax"].Array
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind in "UO":
            np.testing.assert_array_equal(found[name], values, strict=True)
            continue
        assert isinstance(found[name], kind), name
        there = np.asarray(found[name])
        assert there.dtype == values.dtype or (device != "cpu" and values.itemsize == 8), name
        assert there.shape == values.shape, name
        np.testing.assert_allclose(there, values, 1e-5, 1e-5, err_msg=name)


def every_transform(data):
    measured = data.statistics(["observ", "action/arm"], quantiles=[0.2, 0.8])
    pictures = ["image", "depth"]
    return [
        [transforms.RandomShift(pictures), transforms.RandomCrop(pictures, size=(9, 11))],
        [transforms.PreprocessImages(noise=False), transforms.ChannelsFirst(pictures)],
        [transforms.Normalize(measured, mode="quantile", clip=25), transforms.PackIndices()],
        [transforms.RelativeActions(column="action/arm", dims=[0, 2])],
        [transforms.ShiftActions(trim=True), transforms.OneHotActions(3, column="action/key")],
        [transforms.FrameStack(pictures, frames=2, fill="zeros")],
        [transforms.Transitions(n=2, flatten=False)],
        [transforms.Transitions(["observ", "depth"], n=2)],
    ]


@pytest.mark.parametrize("number", range(8))
def test_built_in_transforms_give_the_hosts_values(data, device, number):
    options = {"pad": "both", "indices": True, "seed": 0, "sampler": "episodes", "prefetch": 0}
    loader = functools.partial(
        SequenceLoader, data, 16, 5, transform=every_transform(data)[number], **options
    )
    assert_like_host(device, next(loader(device=device)), next(loader()))


def test_noise_stays_in_its_bin_and_inverses_take_device_arrays(data, device):
    images, norm = transforms.PreprocessImages(), every_transform(data)[2][0]
    norm.clip = None
    plain = next(SequenceLoader(data, 16, 5, seed=0))
    one, again = (
        next(SequenceLoader(data, 16, 5, seed=0, device=device, transform=[images, norm]))
        for _ in range(2)
    )
    assert (one["image"] == again["image"]).all() and len(np.unique(one["image"])) > 10_000
    back = norm.inverse(images.inverse({name: one[name] for name in ("image", "observ")}))
    assert type(back["image"]) is type(one["image"])
    np.testing.assert_array_equal(back["image"], plain["image"] & 0xF8)
    np.testing.assert_allclose(back["observ"], plain["observ"], 1e-3, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"length": 5, "pad": "both"},
        {"length": 3, "frame_skip": 3, "pad": True, "goals": {"goal": Goals(["observ"])}},
        {"offsets": {"image": [-1, 0], "action": range(1, 4)}, "pad": "edge"},
        {"length": 4, "sampler": "stream", "transform": transforms.ShiftActions()},
    ],
)
def test_columns_that_stay_on_the_device_give_the_same_batches(data, device, options):
    there = SequenceLoader(data, 8, seed=0, device=device, device_bytes=2**18 + 2**14, **options)
    for found, expected in zip(take(there, 2), SequenceLoader(data, 8, seed=0, **options)):  # noqa: B905
        assert_like_host(device, found, expected)
    kept = there._machine._on_device[0].names()
    assert {"observ", "depth", "reward"} <= kept and not {"image", "note"} & kept


def test_device_columns_follow_mixtures_layers_refreshes_and_written_values(tmp_path, device):
    folders = [write(tmp_path / name, [12, 15], seed) for seed, name in enumerate("ab")]

    def label(folder):
        collector.add_layer(folder, "twice", lambda rows: {"twice": rows["observ"] * 2})

    for folder in folders:
        label(folder)
    options = {"weights": [1, 1], "seed": 0, "indices": True, "sampler": "prioritized"}
    there, here = (
        SequenceLoader([Dataset(f, layers=["twice"]) for f in folders], 8, 4, **options, **more)
        for more in ({"device": device, "device_bytes": 2**30}, {})
    )
    for step in range(4):
        batches = next(there), next(here)
        assert_like_host(device, *batches)
        label(write(folders[0], [20], step))
        for loader, batch in zip((there, here), batches, strict=True):
            loader.update_priorities(batch, batch["reward"][:, 1] + 1)
            loader.write_back(batch, {"observ": np.full((8, 4, 4), step, np.float32)})
            loader.refresh()
    assert "twice" in there._machine._on_device[0].names()


def test_a_held_batch_is_never_overwritten(data, device):
    held = take(SequenceLoader(data, 32, 8, seed=0, device=device), 12)
    for found, expected in zip(held, SequenceLoader(data, 32, 8, seed=0), strict=False):
        assert_like_host(device, found, expected)


def test_page_locked_memory_is_unlocked_before_it_is_freed():
    from collector.read.batch_memory import BatchMemory

    locked = set()

    def lock(*pages):
        locked.add(pages)
        return functools.partial(locked.remove, pages)

    memory, column = BatchMemory(lock), collector.Column("image", np.dtype(np.uint8), (2**18,))
    for _ in range(3):
        assert {(memory.rows(column, 2).ctypes.data, 2**19)} == locked
    del memory
    assert not locked


def test_the_torch_dataset_takes_a_device_and_pickles(data):
    torch = pytest.importorskip("torch")
    from collector.torch import SequenceDataset

    def halved(batch):
        return {"image": batch["image"].to(torch.float16) / 2}

    dataset = SequenceDataset(data, 4, 4, seed=0, device=torch.device("cpu"), transform=halved)
    copied = pickle.loads(pickle.dumps(dataset.loader))
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_size=None)))
    assert batch["image"].dtype == torch.float16 and batch["image"].equal(next(copied)["image"])


def test_a_jax_sharding_splits_the_batch(tmp_path):
    pytest.importorskip("jax")
    script = """if True:
        import sys, jax, collector
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices(), ["batch"])
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
        options = {"seed": 0, "transform": collector.transforms.RandomShift(), "pad": "both"}
        expected = next(collector.SequenceLoader(sys.argv[1], 4, 3, **options))
        options |= {"device": split, "device_bytes": 2**12}
        for name, found in next(collector.SequenceLoader(sys.argv[1], 4, 3, **options)).items():
            assert (found == expected[name]).all(), name
            assert found.sharding.is_equivalent_to(split, found.ndim), name
    """
    subprocess.run([sys.executable, "-c", script, fill(tmp_path, [9], pixels=True)], check=True)


def test_jax_refuses_an_integer_that_it_would_change(tmp_path):
    jax = pytest.importorskip("jax")
    with collector.Writer(tmp_path) as writer:
        writer.write({"time": np.full(3, 2**40), "action": np.zeros(3), "reward": np.zeros(3)})
    with pytest.raises(collector.SchemaError, match="'time' holds 1099511627776.*jax_enable_x64"):
        next(SequenceLoader(tmp_path, 2, 2, device=jax.devices("cpu")[0]))


def test_wrong_devices_are_refused_by_name(data):
    with pytest.raises(collector.UsageError, match="device_bytes keeps columns on a device"):
        SequenceLoader(data, 2, 2, device_bytes=100)
    pytest.importorskip("torch")
    with pytest.raises(collector.UsageError, match="PyTorch cannot use device='gpu'"):
        SequenceLoader(data, 2, 2, device="gpu")


def test_the_report_names_what_training_waits_for(data):
    def slow(batch):
        time.sleep(0.02)
        return batch

    loader = SequenceLoader(data, 4, 4, transform=slow, threads=1)
    assert loader.report().batches == 0
    take(loader, 6)
    report = loader.report()
    assert (report.batches, report.argument) == (5, "device") and report.transforming > 0.01
    assert "spent waiting" in str(report) and loader.report().batches == 0
    inside = SequenceLoader(data, 4, 4, prefetch=0)
    assert take(inside, 5) and inside.report().argument == "prefetch"


def test_the_advice_follows_the_slowest_stage():
    from collector.load.report import Setup, _advice

    usual = Setup(16, 15, False, 15, False, True, False, False, None, ["image"])
    for slowest, changes, argument in [
        ("decoding", {"processes": 2}, "processes"),
        ("decoding", {"fitting_cache_bytes": 2**33}, "cache_bytes"),
        ("decoding", {}, "columns"),
        ("fetching", {"remote": True}, "storage_options"),
        ("copying", {}, "device_bytes"),
    ]:
        stages = {"decoding": 0.0, "fetching": 0.0, "copying": 0.0, slowest: 1.0}
        assert _advice(usual._replace(**changes), stages, 0.1)[0] == argument
