"""Random writes, tags, layers, renames, housekeeping, conversions and samples, against dicts."""

import itertools
import shutil
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import collector
from collector import Dataset, SequenceLoader, samplers, transforms

PICK = st.integers(0, 99)
FORMATS = st.sampled_from(["npz", "hdf5", "parquet"])


def values_of(mark):
    """An episode's real rows. Its mark is in every value, and no value is zero."""
    steps = 10.0 * mark + np.arange(1, 3 + mark % 3)
    return {"state": np.stack([steps, -steps], 1), "action": steps + 0.5, "force": steps + 0.25}


def scaled(state, factor):
    return lambda rows: {"label": factor * np.abs(rows[state][:, 0])}


@dataclass
class Folder:
    """What a folder should hold. Episodes are known by their marks."""

    path: Path
    state: str = "observ"
    #: Whether its state has the elements `down, up`, and not `up, down`.
    swapped: bool = False
    marks: set = field(default_factory=set)
    #: By mark, the time and the value of the tag `bad`.
    tags: dict = field(default_factory=dict)
    #: By mark, the factor that its rows in the layer were computed with.
    layer: dict = field(default_factory=dict)

    def records(self):
        data = Dataset(self.path)
        return {int(abs(own[self.state][0, 0]) // 10): r for own, r in zip(data, data.records)}  # noqa: B905

    def bad(self, mark):
        return self.tags.get(mark, (0, None))[1]


class Model(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.clock = Path(tempfile.mkdtemp()), itertools.count(1)
        self.folders, self.written = [], set()

    def teardown(self):
        shutil.rmtree(self.root)

    def new(self, **fields):
        return Folder(self.root / str(next(self.clock)), **fields)

    def pick(self, number):
        return self.folders[number % len(self.folders)]

    @initialize(format=FORMATS)
    def begin(self, format):
        self.import_some([1, 2, 3], format, False)

    @precondition(lambda self: len(self.folders) < 4)
    @rule(
        marks=st.lists(st.integers(1, 6), min_size=1, unique=True),
        format=FORMATS,
        swap=st.booleans(),
    )
    def import_some(self, marks, format, swap):
        """One mark is one episode, whichever file has it, and at whatever place."""
        folder, rows = self.new(marks=set(marks), swapped=swap), list(map(values_of, marks))
        with h5py.File(source := folder.path.with_suffix(".h5"), "w") as file:
            for key, name in (("observations", "state"), ("actions", "action"), ("force", "force")):
                file[key] = np.concatenate([own[name] for own in rows])
            ends = np.cumsum([len(own["action"]) for own in rows]) - 1
            file["timeouts"] = np.isin(np.arange(ends[-1] + 1), ends)
            file["terminals"], file["rewards"] = np.zeros((2, ends[-1] + 1), "f4")
        if swap:  # Only a copy can be, since other values would be another episode.
            seed = self.new(swapped=True, marks={mark := 100 + next(self.clock)})
            self.store(seed, mark)
            collector.convert(source, folder.path, format)
            collector.describe(folder.path, names={"observ": ["up", "down"]})
            collector.convert(folder.path, seed.path, format, append=True)
            seed.marks |= folder.marks
            folder = seed
        else:
            collector.convert(source, folder.path, format)
            collector.describe(folder.path, names={"observ": ["up", "down"]})
        self.folders.append(folder)

    def store(self, folder, mark):
        own = values_of(mark)
        state = own["state"][:, ::-1] if folder.swapped else own["state"]
        episode = {folder.state: state[[*range(len(state)), -1]], "action": own["action"]}
        episode |= {"reward": np.zeros(len(state)), "info/force": np.append(own["force"], 0)}
        episode["has_observation"] = np.arange(len(state) + 1) < len(state)
        with collector.Writer(folder.path, "parquet") as writer:
            writer.write(episode, truncated=True)
        names = ["down", "up"] if folder.swapped else ["up", "down"]
        collector.describe(folder.path, names={folder.state: names})
        self.written.add(mark)

    @rule(which=PICK)
    def write(self, which):
        self.pick(which).marks.add(mark := 100 + next(self.clock))
        self.store(self.pick(which), mark)

    @rule(which=PICK, episode=PICK, bad=st.sampled_from([True, False, None]))
    def tag(self, which, episode, bad):
        folder = self.pick(which)
        mark = sorted(folder.marks)[episode % len(folder.marks)]
        collector.tag(folder.path, folder.records()[mark].id, bad=bad)
        folder.tags[mark] = next(self.clock), bad

    @rule(which=PICK, factor=st.sampled_from([2, 3]))
    def add_layer(self, which, factor):
        folder = self.pick(which)
        if set(folder.layer.values()) - {factor}:
            with pytest.raises(collector.SchemaError, match="another function"):
                collector.add_layer(folder.path, "label", scaled(folder.state, factor))
            collector.remove_layer(folder.path, "label")
        collector.add_layer(folder.path, "label", scaled(folder.state, factor))
        folder.layer = dict.fromkeys(folder.marks, factor)

    @rule(which=PICK, episode=PICK)
    def tidy(self, which, episode):
        folder = self.pick(which)
        mark = sorted(folder.marks)[episode % len(folder.marks)]
        if len(folder.marks - self.written - {mark}) > 0:
            collector.prune(folder.path, ids=[folder.records()[mark].id])
            folder.marks.remove(mark)
            folder.tags.pop(mark, None), folder.layer.pop(mark, None)
        if any(folder.path.glob("*.parquet")):
            collector.compact(folder.path)

    @rule(one=PICK, other=PICK, format=FORMATS, append=st.booleans(), good=st.booleans())
    def convert(self, one, other, format, append, good):
        sources = list({own.path: own for own in (self.pick(one), self.pick(other))}.values())
        append = append and len(sources) == 2
        target = sources.pop() if append else self.new(swapped=sources[0].swapped)
        target.state = target.state if append else ["observ", "joints"][one % 2]
        views = [Dataset(own.path, rename={own.state: target.state}) for own in sources]
        if good:
            views = [view.filter(lambda record: not record.metadata.get("bad")) for view in views]
        chosen = {m for own in sources for m in own.marks if not (good and own.bad(m))}
        if not chosen - self.written:
            return
        factors = {factor for own in (*sources, target) for factor in own.layer.values()}
        try:
            collector.convert(views, target.path, format, append=append)
        except collector.SchemaError as error:
            # Code that names another column is another function, as far as anyone can tell.
            assert (
                "layer 'label'" in str(error) and sum(bool(o.layer) for o in (*sources, target)) > 1
            )
            return
        assert len(factors) < 2
        target.marks |= chosen
        for own in sources:
            for mark in own.marks & target.marks:
                if own.tags.get(mark, (0,))[0] > target.tags.get(mark, (0,))[0]:
                    target.tags[mark] = own.tags[mark]
                target.layer |= {mark: own.layer[mark]} if mark in own.layer else {}
        if not append:
            self.folders = [*self.folders[-3:], target]

    @rule(which=PICK, length=st.integers(1, 3), skip=st.sampled_from([None, 2]))
    def sample(self, which, length, skip):
        folder = self.pick(which)
        data = Dataset(folder.path, rename={"action": "command"})
        statistics = data.statistics(names := ["command", "info/force"])
        for name, key in zip(names, ("action", "force"), strict=True):
            real = np.concatenate([values_of(mark)[key] for mark in folder.marks])
            assert statistics[name].count == len(real)
            assert statistics[name].mean == pytest.approx(real.mean())
        options = {"sampler": samplers.Epoch(shuffle=False), "columns": names, "pad": True}
        plain, found = (
            next(SequenceLoader(data, 500, length, frame_skip=skip, transform=own, **options))
            for own in (None, transforms.Normalize(statistics))
        )
        for name in names:
            expected = (plain[name] - statistics[name].mean) / statistics[name].std
            np.testing.assert_allclose(found[name], expected * (plain[name] != 0), atol=1e-5)

    @invariant()
    def each_folder_holds_what_it_should(self):
        for folder in self.folders:
            records, data = folder.records(), Dataset(folder.path)
            assert len(data) == len(folder.marks) and records.keys() == folder.marks
            for (mark, record), episode in zip(records.items(), data, strict=True):
                expected, order = values_of(mark), -1 if folder.swapped else 1
                assert record.metadata.get("bad") is folder.bad(mark)
                assert np.array_equal(episode[folder.state][:-1, ::order], expected["state"])
                assert np.array_equal(episode["action"][1:], expected["action"])
            if folder.layer:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", collector.CollectorWarning)
                    layered = list(Dataset(folder.path, layers=["label"]))
                levels = [(abs(own[folder.state][0, 0]), own["label"][0]) for own in layered]
                assert {int(level // 10): label / level for level, label in levels} == folder.layer


TestModel = Model.TestCase
TestModel.settings = settings(max_examples=20, stateful_step_count=16)
