import json

import numpy as np
import pytest
from gymnasium import spaces as gym_spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from collector.schema import spaces
from collector.schema.columns import DTYPES, concatenate_rows
from collector.schema.values import as_array, fit, lossless

NUMERIC = [dtype for name, dtype in DTYPES.items() if name != "text"]


@pytest.mark.parametrize("source", NUMERIC, ids=str)
@settings(max_examples=20)
@given(data=st.data())
def test_a_lossless_cast_keeps_the_exact_value(source, data):
    array = data.draw(hnp.arrays(source, 1))
    for target in NUMERIC:
        with np.errstate(all="ignore"):
            before, after = array.item(), array.astype(target).item()
        exact = before == after or (before != before and after != after)
        assert (lossless(array, target) is not None) == exact


@pytest.mark.parametrize(
    ("value", "target"),
    [
        (2**53 + 1, "float64"),
        (2**63 - 1, "float64"),
        (-1, "uint64"),
        (2.0**63, "int64"),
        (2, "bool"),
    ],
)
def test_edge_values_do_not_pass_as_lossless(value, target):
    assert lossless(np.array([value]), DTYPES[target]) is None


@pytest.mark.parametrize(
    "space",
    [
        gym_spaces.Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf])),
        gym_spaces.Box(0, 2**63 - 2, (2,), np.int64),
        gym_spaces.Box(0, 255, (64, 64, 3), np.uint8),
        gym_spaces.Discrete(3, start=-1),
        gym_spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]]),
        gym_spaces.Tuple([gym_spaces.MultiBinary(3), gym_spaces.MultiBinary((2, 2))]),
        gym_spaces.Dict([("z", gym_spaces.Text(5, charset="aé")), ("a", gym_spaces.Discrete(2))]),
    ],
    ids=repr,
)
def test_spaces_survive_strict_json(space):
    text = json.dumps(spaces.describe(space), allow_nan=False)
    assert len(text) < 300
    assert repr(spaces.rebuild(json.loads(text))) == repr(space)


def test_narrow_floats_become_float32_exactly():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    numbers = [0.5, -1.75]
    tensor = torch.tensor(numbers, dtype=torch.bfloat16, requires_grad=True)
    values = [tensor, list(tensor), tensor.detach().to(torch.float8_e4m3fn)]
    values += [np.array(numbers, dtype) for dtype in (jnp.bfloat16, jnp.float8_e5m2)]
    for value in values:
        np.testing.assert_array_equal(as_array("x", value), np.float32(numbers), strict=True)


def test_one_long_text_pads_no_other():
    texts = ["a"] * 5000 + ["x" * 200_000]
    pieces = [as_array("say", texts[:-1]), as_array("say", texts[-1:])]
    assert [piece.dtype.kind for piece in pieces] == ["U", "U"]
    for array in (as_array("say", texts), concatenate_rows(pieces)):
        assert array.dtype == object and array.tolist() == texts
        assert fit("say", array, DTYPES["text"]) is array
        assert lossless(array, DTYPES["float32"]) is None
