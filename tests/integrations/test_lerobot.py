"""LeRobot on a link, beside LeRobot on an export. Run them with scripts/test-trainers."""

import os
import subprocess
import sys

import pytest
from linked_views import VIEWS, curated, linked_and_exported

pytestmark = pytest.mark.slow
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
#: LeRobot's trainer, unchanged, but for printing each loss in full.
TRAINER = """
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts.lerobot_train import main

def printing(self, batch, forward=ACTPolicy.forward):
    result = forward(self, batch)
    print("\\nLOSS", result[0].item().hex())
    return result

ACTPolicy.forward = printing
if __name__ == "__main__":
    main()
"""


@pytest.fixture
def opened(monkeypatch, tmp_path):
    for name, value in (OFFLINE | {"HF_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("lerobot")
    from lerobot.datasets import LeRobotDataset

    import collector.integrations.lerobot  # noqa: F401

    return lambda root, **options: LeRobotDataset("local/link", root=root, **options)


def windows(policy, meta):
    from lerobot.datasets.factory import resolve_delta_timestamps
    from lerobot.policies.factory import make_policy_config

    return policy and resolve_delta_timestamps(make_policy_config(policy, device="cpu"), meta)


def assert_same_item(found, expected):
    import torch

    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(found[key], value, rtol=0, atol=0, msg=f"{key}: {{}}".format)
        else:
            assert found[key] == value, key


@pytest.mark.parametrize("make", VIEWS)
def test_items_equal_those_of_an_export(tmp_path, opened, make):
    roots = linked_and_exported(make, tmp_path)
    for policy in (None, "act", "diffusion", "smolvla"):
        options = {"delta_timestamps": windows(policy, opened(roots[0]).meta)}
        ours, theirs = (opened(root, **options, return_uint8=bool(policy)) for root in roots)
        assert (len(ours), ours.num_episodes) == (len(theirs), theirs.num_episodes)
        every = list(range(len(theirs)))
        for found, expected in zip(
            ours.__getitems__(every), theirs.__getitems__(every), strict=True
        ):
            assert_same_item(found, expected)
        assert_same_item(ours[-1], theirs[len(theirs) - 1])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_and_a_sampler_over_some_episodes(tmp_path, opened, start):
    import torch
    from lerobot.datasets import EpisodeAwareSampler

    def batches(root, **workers):
        data = opened(root, episodes=[2, 0], image_transforms=torch.flipud)
        ends = (data.meta.episodes[f"dataset_{end}_index"] for end in ("from", "to"))
        chosen = {"episode_indices_to_use": data.episodes, "drop_n_last_frames": 2}
        sampler = EpisodeAwareSampler(
            *ends, **chosen, absolute_to_relative_idx=data.absolute_to_relative_idx
        )
        return list(torch.utils.data.DataLoader(data, 8, sampler=sampler, **workers))

    link, export = linked_and_exported(curated, tmp_path)
    found = batches(link, num_workers=2, multiprocessing_context=start)
    for one, other in zip(found, batches(export), strict=True):
        assert_same_item(one, other)


def test_act_has_the_same_losses_for_50_steps(tmp_path, opened):
    (tmp_path / "train.py").write_text(TRAINER)
    policy = "type=act device=cpu push_to_hub=false pretrained_backbone_weights=null dim_model=32 "
    policy += "n_heads=2 dim_feedforward=32 n_encoder_layers=1 n_vae_encoder_layers=1 "
    policy += "chunk_size=5 n_action_steps=5"
    flags = [f"--policy.{flag}" for flag in policy.split()]
    flags += [
        "--steps=50",
        "--batch_size=4",
        "--num_workers=1",
        "--seed=1",
        "--save_checkpoint=false",
    ]
    flags += ["--trackio.enable=false", "--dataset.repo_id=local/link"]

    def losses(root, *more):
        places = f"--dataset.root={root}", f"--output_dir={root}-run"
        command = [sys.executable, "train.py", *flags, *places, *more]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return [line for line in done.stdout.splitlines() if line.startswith("LOSS")]

    link, export = linked_and_exported(curated, tmp_path)
    found = losses(link, "--dataset.discover_packages_path=collector.integrations.lerobot")
    assert found == losses(export) and len(set(found)) == 50


def test_another_contract_is_a_clear_error(tmp_path, opened):
    script = "import lerobot.datasets.storage as s; del s.register_dataset_reader\n"
    script += "import collector.integrations.lerobot"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "It is tested with LeRobot 0.7.1" in done.stderr
