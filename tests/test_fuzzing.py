"""The checks of `fuzzing.py`, on its seeds and on seeded changes to them."""

import random

import fuzzing
import pytest

pytest.importorskip("av"), pytest.importorskip("simplejpeg")


def change_bytes(data, rng):
    changed, at = bytearray(data), rng.randrange(len(data))
    # Headers, the trailer and the central directory lie at the ends.
    at = rng.choice([at, at % 100, len(data) - 1 - at % min(len(data), 600)])
    changed[at : at + rng.choice([0, 1, 1, 4, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(changed)


def test_the_seeds_are_sound():
    for file in {*fuzzing.SHARDS, *fuzzing.ARCHIVES}:
        assert fuzzing.read_everything(file.name, file.read_bytes())
    assert all(fuzzing.manifest(seed) for seed in fuzzing.seeds("manifest"))
    assert all(fuzzing.packets(seed) for seed in fuzzing.seeds("packets"))


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_changed_bytes_give_right_data_or_our_error(target):
    rng, seeds = random.Random(0), fuzzing.seeds(target)
    read = [fuzzing.TARGETS[target](change_bytes(rng.choice(seeds), rng)) for _ in range(300)]
    assert not all(read)


def test_changed_values_of_a_manifest_give_right_data_or_our_error():
    seeds = fuzzing.seeds("manifest")
    read = [fuzzing.manifest(fuzzing.change_a_value(seeds[min(n % 6, 3)], n)) for n in range(600)]
    assert any(read) and not all(read)
