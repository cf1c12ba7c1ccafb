"""Replaces dreamerv3-torch's training buffer. In its dreamer.py, before `main(config)`:

    writer = dreamerv3_torch_replay.install(sys.modules[__name__], config)

It has no buffer object, so `install` replaces the five functions that make up its buffer. The
environments must run in the same process, as they do by default. Evaluation is left as it is.
"""

import gym
import numpy as np

from collector import SequenceLoader, StepWriter, samplers


class Recorded(gym.Wrapper):
    def __init__(self, env, writer, stream):
        super().__init__(env)
        self.writer, self.stream = writer, stream

    def reset(self):
        return self.add(np.zeros(self.action_space.shape, "f"), self.env.reset(), 0.0, False)[0]

    def step(self, action):
        return self.add(action["action"], *self.env.step(action))

    def add(self, action, observation, reward, done, info=None):
        row = {name: value for name, value in observation.items() if "log_" not in name}
        self.writer.add(row | {"action": action, "reward": reward, "is_last": done}, self.stream)
        return observation, reward, done, info


def install(dreamer, config):
    """Return the writer, to be closed after `main`."""
    writer = StepWriter(
        f"{config.logdir}/episodes", "parquet", alignment="into", streams=config.envs
    )
    options = {"sampler": samplers.Stream(restart_every=1), "capacity": config.dataset_size}
    loaders = iter([SequenceLoader(writer, config.batch_size, config.batch_length, **options)])
    make_env, make_dataset, tools = dreamer.make_env, dreamer.make_dataset, dreamer.tools
    save, finished = tools.save_episodes, []

    def recorded(config, mode, number):
        env = make_env(config, mode, number)
        return Recorded(env, writer, number) if mode == "train" else env

    def forget_finished(cache, limit):
        """Its own cache is still used to log each episode."""
        del cache[finished.pop()]
        return writer.dataset.steps

    dreamer.make_env, dreamer.count_steps = recorded, lambda folder: writer.dataset.steps
    # `main` asks for the training batches first, and then for those of evaluation.
    dreamer.make_dataset = lambda *arguments: next(loaders, None) or make_dataset(*arguments)
    tools.save_episodes = lambda to, own: (
        finished.extend(own) if to == config.traindir else save(to, own)
    )
    tools.erase_over_episodes = forget_finished
    return writer
