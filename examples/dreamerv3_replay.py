"""The methods of DreamerV3's `embodied.replay.Replay`. Return one from its `make_replay`.

A window that reaches an episode's end goes on in a random episode, not in the next one recorded.
The action in a window's last row is zero; the agent does not train on it.
"""

import numpy as np

import collector
from collector import samplers, transforms

#: DreamerV3 names a row by 20 bytes.
STEP_ID = np.dtype([("episode", "V16"), ("row", ">u4")])


class Replay:
    def __init__(self, length, capacity=None, *, directory, online=False, seed=0, streams=16):
        self.writer = collector.StepWriter(
            str(directory), "parquet", alignment="mixed", streams=streams
        )
        self.length, self.online, self.loaders = length, online, {}
        self.options = {"capacity": capacity, "seed": seed, "indices": True}
        self.options["transform"] = transforms.ShiftActions()
        self.data = collector.SequenceLoader(self.writer, 1, 1).dataset

    def __len__(self):
        return min(self.data.steps + len(self.data), self.options["capacity"] or np.inf)

    def stats(self):
        return {"items": len(self), "episodes": len(self.data)}

    def add(self, step, worker=0):
        self.writer.add({k: v for k, v in step.items() if not k.startswith("log/")}, worker)

    def sample(self, batch, mode="train"):
        if (batch, mode) not in self.loaders:
            online = self.online and mode == "train"
            sampler = (
                samplers.Online(crosses_episodes=True)
                if online
                else samplers.Stream(restart_every=1)
            )
            self.loaders[batch, mode] = collector.SequenceLoader(
                self.writer, batch, self.length, sampler=sampler, **self.options
            )
        rows = next(self.loaders[batch, mode])
        rows["is_last"][:, :-1] |= rows["is_first"][:, 1:]
        ids = np.empty(rows["step"].shape, STEP_ID)
        text = rows.pop("episode_id").view(np.uint32).astype(np.uint8).tobytes().decode()
        ids["episode"].flat, ids["row"] = (
            np.frombuffer(bytes.fromhex(text), "V16"),
            rows.pop("step"),
        )
        rows["stepid"] = ids[..., None].view(np.uint8)
        return {k: v for k, v in rows.items() if not k.startswith(("written/", "has_action"))}

    def update(self, data):
        ids = np.ascontiguousarray(data["stepid"]).view(STEP_ID)[..., 0]
        text = np.frombuffer(ids["episode"].tobytes().hex().encode("utf-32-le"), "U32")
        rows = {"episode_id": text.reshape(ids.shape), "step": ids["row"].astype(int)}
        values = {k: v for k, v in data.items() if k not in ("stepid", "priority")}
        for (_, mode), loader in self.loaders.items():
            if mode == "train":
                loader.write_back(rows, values)

    def save(self):
        self.writer.flush(partial=True)

    def load(self, data=None):
        """The folder's episodes are there already."""
