import pytest
from collecting import WALK, contents

import collector

pytest_plugins = ["s3_fixtures"]


@pytest.mark.filterwarnings("ignore:A worker died")
def test_the_bucket_decides_what_a_killed_worker_left(tmp_path, s3, s3_url):
    common = {"episodes": 6, "seed": 0, "format": "parquet", "part_bytes": 64}
    collector.collect(WALK, tmp_path / "calm", env_options={"length": 10}, **common)
    walk = {"length": 10, "die": ("step", 18), "once": tmp_path / "died"}
    done = collector.collect(
        WALK, s3_url, workers=2, env_options=walk, storage_options=s3.options, **common
    )
    assert done.worker_deaths == 1
    assert contents(s3_url, storage_options=s3.options) == contents(tmp_path / "calm")
