"""The methods of DreamerV3's `embodied.replay.Replay`. Return one from its `make_replay`.

A window that reaches an episode's end goes on in a random episode, not in the next one recorded.
The action in a window's last row is zero; the agent does not train on it.
"""

from collector import SequenceLoader, StepWriter, samplers, transforms

STEP_ID = transforms.PackIndices("stepid")


class Replay:
    def __init__(self, length, capacity=None, *, directory, online=False, seed=0, streams=16):
        self.writer = StepWriter(str(directory), "parquet", alignment="mixed", streams=streams)
        self.options = {"length": length, "capacity": capacity, "seed": seed, "indices": True}
        self.options["transform"] = [transforms.ShiftActions(), STEP_ID]
        self.samplers = {"train": samplers.Online(crosses_episodes=True)} if online else {}
        self.loaders = {}

    def __len__(self):
        rows = self.writer.dataset.steps + len(self.writer.dataset)
        return min(rows, self.options["capacity"] or rows)

    def stats(self):
        return {"items": len(self)}

    def add(self, step, worker=0):
        self.writer.add({k: v for k, v in step.items() if not k.startswith("log/")}, worker)

    def sample(self, batch, mode="train"):
        if mode not in self.loaders or self.loaders[mode].batch_size != batch:
            sampler = self.samplers.get(mode, samplers.Stream(restart_every=1))
            self.loaders[mode] = SequenceLoader(self.writer, batch, sampler=sampler, **self.options)
        rows = next(self.loaders[mode])
        rows["is_last"][:, :-1] |= rows["is_first"][:, 1:]
        return {k: v for k, v in rows.items() if not k.startswith(("written/", "has_action"))}

    def update(self, data):
        values = {k: v for k, v in data.items() if k not in ("stepid", "priority")}
        self.loaders["train"].write_back(STEP_ID.inverse(data), values)

    def save(self):
        self.writer.flush(partial=True)

    def load(self, data=None):
        """The folder's episodes are there already."""
