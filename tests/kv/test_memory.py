import pytest
import torch

from kvboost.kv import default_budget, memory

VERSION_2 = {
    "self": "0::/pod/app\n",
    "pod/app/memory.max": "max\n",
    "pod/memory.max": "1000\n",
    "pod/memory.stat": "anon 300\nfile 600\n",
}
VERSION_1 = {
    "self": "4:cpu,cpuacct:/x\n3:memory:/docker/not-mounted-inside\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.stat": "total_cache 600\ntotal_rss 300\n",
}


@pytest.mark.parametrize(("files", "room"), [(VERSION_2, [700]), (VERSION_1, [700]), ({}, [])])
def test_container_limits_are_found(tmp_path, files, room):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(memory.room_in_containers(tmp_path / "self", tmp_path)) == room


def test_the_default_budget_is_a_quarter_of_the_tightest_room(monkeypatch):
    monkeypatch.setattr(memory, "room_in_containers", lambda: [8000, 4000])
    assert default_budget(torch.device("cpu")) == 1000
