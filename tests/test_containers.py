import pytest

from kvboost import containers

VERSION_2 = {
    "self": "0::/pod/app\n",
    "pod/app/memory.max": "max\n",
    "pod/app/cpu.max": "max 100000\n",
    "pod/memory.max": "1000\n",
    "pod/memory.stat": "anon 300\nfile 600\n",
    "pod/cpu.max": "250000 100000\n",
    "cpu.max": "50000 100000\n",
}
VERSION_1 = {
    "self": "4:cpu,cpuacct:/x\n3:memory:/docker/not-mounted-inside\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.stat": "total_cache 600\ntotal_rss 300\n",
    "cpu/x/cpu.cfs_quota_us": "300000\n",
    "cpu/x/cpu.cfs_period_us": "100000\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "room", "cores"), [(VERSION_2, [700], [2, 1]), (VERSION_1, [700], [3]), ({}, [], [])]
)
def test_container_limits_are_found(tmp_path, files, room, cores):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(containers.memory_left(tmp_path / "self", tmp_path)) == room
    assert list(containers.cores_allowed(tmp_path / "self", tmp_path)) == cores
