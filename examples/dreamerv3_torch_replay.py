"""Replaces dreamerv3-torch's training buffer. In its dreamer.py, before `main(config)`:

    writer = dreamerv3_torch_replay.install(sys.modules[__name__], config)

The environments must run in the same process, as they do by default. Evaluation is left as it is.
"""

import pathlib

import gym
import numpy as np

import collector


class Recorded(gym.Wrapper):
    def __init__(self, env, writer, stream):
        super().__init__(env)
        self.writer, self.stream = writer, stream

    def reset(self):
        observation = self.env.reset()
        self.add(observation, np.zeros(self.action_space.shape, np.float32), 0.0, False)
        return observation

    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        self.add(observation, action["action"], reward, done)
        return observation, reward, done, info

    def add(self, observation, action, reward, done):
        row = {name: value for name, value in observation.items() if "log_" not in name}
        self.writer.add(row | {"action": action, "reward": reward, "is_last": done}, self.stream)


def install(dreamer, config):
    """Return the writer, to be closed after `main`."""
    folder = pathlib.Path(config.logdir).expanduser() / "episodes"
    writer = collector.StepWriter(folder, "parquet", alignment="into", streams=config.envs)
    sampler = collector.samplers.Stream(restart_every=1)
    sizes = config.batch_size, config.batch_length
    loader = collector.SequenceLoader(writer, *sizes, sampler=sampler, capacity=config.dataset_size)
    make_env, make_dataset, tools = dreamer.make_env, dreamer.make_dataset, dreamer.tools
    save_episodes, loaders = tools.save_episodes, iter([loader])

    def recorded(config, mode, number):
        env = make_env(config, mode, number)
        return Recorded(env, writer, number) if mode == "train" else env

    def forget_finished(cache, limit):
        """Its own cache is still used to log each episode."""
        while len(cache) > 2 * config.envs:
            del cache[next(key for key in cache if key in finished)]
        return loader.dataset.steps

    def save(directory, episodes):
        if directory == config.traindir:
            finished.update(episodes)
        else:
            save_episodes(directory, episodes)

    finished = set()
    dreamer.make_env, dreamer.count_steps = recorded, lambda folder: loader.dataset.steps
    # `main` asks for the training batches first, and then for those of evaluation.
    dreamer.make_dataset = lambda *arguments: next(loaders, None) or make_dataset(*arguments)
    tools.save_episodes, tools.erase_over_episodes = save, forget_finished
    return writer
