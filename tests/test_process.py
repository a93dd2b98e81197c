"""The engine inside programs that fork, change directory, and exit in every way."""

import subprocess
import sys

from tests.models import text

PROGRAM = """
import asyncio, atexit, multiprocessing, os, sys, threading
import kvboost

def new():
    return kvboost.KVBoost.from_pretrained(sys.argv[1], disk_cache_dir=sys.argv[2], chunk_size=4)

def say(name, action):
    try:
        print(name, action(), flush=True)
    except kvboost.KVBoostError as error:
        print(name, str(error)[:28], flush=True)

async def streamed(seed):
    async with engine.astream([seed] * 40, 3, ignore_eos=True) as stream:
        return len([piece async for piece in stream]) >= 0 and stream.result.generated_tokens

def child():
    say("inherited", lambda: engine.generate([2] * 400))
    say("inherited async", lambda: asyncio.run(streamed(2)))
    engine.close()
    say("own", lambda: new().warm([3] * 400))  # and it exits without closing

def after_main():
    threading.main_thread().join()
    say("after main", lambda: asyncio.run(streamed(4)))

def at_exit():
    say("at exit", lambda: engine.warm([5] * 400))
    say("at exit async", lambda: asyncio.run(streamed(6)))

engine = new()
engine.warm([1] * 400)
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
threading.Thread(target=after_main).start()
atexit.register(at_exit)
"""


def test_a_program_that_forks_and_outlives_its_main_thread_works_or_is_told_why(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    command = [sys.executable, "-c", PROGRAM, folder, tmp_path]
    assert subprocess.check_output(command, text=True, timeout=300).splitlines() == [
        "inherited this engine belongs to the p",
        "inherited async this engine belongs to the p",
        "own 100",
        "after main 3",
        "at exit 100",
        "at exit async Python is exiting, so only b",
    ]
    assert len([*tmp_path.rglob("*.kv")]) == 100 + 100 + 11 + 100


def test_a_relative_cache_folder_stays_where_it_was_when_the_directory_changes(
    serve, tmp_path, monkeypatch
):
    (tmp_path / "later").mkdir()
    monkeypatch.chdir(tmp_path)
    with serve(disk_cache_dir="kv") as engine:
        monkeypatch.chdir("later")
        monkeypatch.setenv("KVBOOST_DISK_CACHE_DIR", "elsewhere")
        engine.warm(text(0, 50))
    assert [path.parent.parent for path in tmp_path.rglob("*.kv")] == [tmp_path / "kv"]
