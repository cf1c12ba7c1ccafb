"""TD-MPC2's replay buffer for one task. In its train.py, import `Buffer` from here."""

import collector
from collector.torch import SequenceDataset


class Buffer:
    def __init__(self, cfg, device="cuda:0"):
        self.device, self.num_eps = device, 0
        self.writer = collector.StepWriter(cfg.work_dir / "episodes", "parquet", alignment="into")
        options = {"sampler": "episodes", "capacity": cfg.buffer_size, "seed": cfg.seed}
        self.batches = iter(
            SequenceDataset(self.writer, cfg.batch_size, cfg.horizon + 1, **options)
        )

    def add(self, episode):
        """Row 0 of the episode has NaN for all but the observation."""
        rows = episode.select("obs", "action", "reward").to_dict()
        ends = {"is_last": [False] * (len(episode) - 1) + [True]}
        self.writer.extend(rows | ends | {"is_terminal": episode["terminated"] == 1}, stream=0)
        self.num_eps += 1
        return self.num_eps

    def sample(self):
        batch = {
            k: v.transpose(0, 1).contiguous().to(self.device) for k, v in next(self.batches).items()
        }
        reward, terminated = batch["reward"][1:, :, None], batch["is_terminal"][1:, :, None].float()
        return batch["obs"], batch["action"][1:], reward, terminated, None
