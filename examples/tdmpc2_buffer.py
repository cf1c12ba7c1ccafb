"""TD-MPC2's replay buffer for one task. In its train.py, import `Buffer` from here."""

import collector
from collector.torch import SequenceDataset


class Buffer:
    def __init__(self, cfg, device="cuda:0"):
        self.device, self.writer = device, collector.Writer(cfg.work_dir / "episodes", "parquet")
        options = {"sampler": "episodes", "capacity": cfg.buffer_size, "seed": cfg.seed}
        self.loader = iter(SequenceDataset(self.writer, cfg.batch_size, cfg.horizon + 1, **options))

    def add(self, episode):
        rows = episode.select("obs", "action", "reward").to_dict()
        self.writer.write(rows, terminated=bool(episode["terminated"][-1]))
        return len(self.writer.dataset)

    def sample(self):
        b = {
            k: v.transpose(0, 1).contiguous().to(self.device) for k, v in next(self.loader).items()
        }
        ended = b["is_terminal"][1:, :, None].float()
        return b["obs"], b["action"][1:], b["reward"][1:, :, None], ended, None
