"""TD-MPC2's replay buffer for one task. In its train.py, import `Buffer` from here."""

import collector


class Buffer:
    def __init__(self, cfg, device="cuda:0"):
        self.writer = collector.Writer(cfg.work_dir / "episodes", "parquet")
        sizes = cfg.batch_size, cfg.horizon + 1
        options = {"sampler": "episodes", "capacity": cfg.buffer_size, "seed": cfg.seed}
        self.loader = collector.SequenceLoader(self.writer, *sizes, device=device, **options)

    def add(self, episode):
        rows = episode.select("obs", "action", "reward").to_dict()
        self.writer.write(rows, terminated=bool(episode["terminated"][-1]))
        return len(self.writer.dataset)

    def sample(self):
        b = {name: rows.transpose(0, 1).contiguous() for name, rows in next(self.loader).items()}
        ended = b["is_terminal"][1:, :, None].float()
        return b["obs"], b["action"][1:], b["reward"][1:, :, None], ended, None
