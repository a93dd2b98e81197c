import json

import pytest
import torch
from safetensors.torch import load_file
from transformers.utils import logging

from kvboost import KVBoost
from kvboost.calibration.trainer import Trainer
from tests.models import text

PASSAGES = [text(number, 60) for number in range(2)]


@pytest.fixture
def calibrate(kvboost, folder, tmp_path):
    """Its prompts differ only in their first token, so that a random model can learn from them."""

    def run(count, *flags, output="c.safetensors"):
        prompts = [PASSAGES[0] + PASSAGES[1]]
        prompts += [[n, *PASSAGES[1], *PASSAGES[0], *text(9, 16)] for n in range(count)]
        prompts += prompts[-2:]  # which count once
        (tmp_path / "p").write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
        flags = "--model", folder, "--max-new-tokens", 2, "--output", tmp_path / output, *flags
        return kvboost("calibrate", tmp_path / "p", *flags)

    return run


def test_it_writes_a_file_that_lowers_the_loss_and_resumes_to_the_same_file(
    calibrate, folder, tmp_path, monkeypatch
):
    code, out, err = calibrate(15, "--epochs", 8, "--json")
    outcome = json.loads(out)
    assert (code, outcome["trained_on"], outcome["held_out"]) == (0, 12, 3)
    assert outcome["divergence_with"] < 0.9 * outcome["divergence_without"]
    assert "training, step 48 of 48" in err
    losses = []
    for calibration in None, tmp_path / "c.safetensors":
        engine = KVBoost.from_pretrained(folder, calibration=calibration, recompute_ratio=0.06)
        prompt = [99, *PASSAGES[1], *PASSAGES[0], *text(9, 16)]
        audit = engine.audit([prompt], 2, warm=[PASSAGES[0] + PASSAGES[1]])
        losses.append(audit.audited.reply_divergence)
    assert losses[1] < 0.9 * losses[0]

    loss, calls = Trainer._loss, []

    def interrupted(self, batch):
        if len(calls) == 25:
            raise KeyboardInterrupt
        calls.append(batch)
        return loss(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_loss", interrupted)
        assert calibrate(15, "--epochs", 8, output="again")[0]
    code, out, err = calibrate(15, "--epochs", 8, output="again")
    assert (code, "replaying" in err, "step 20 of" in err, "step 21 of" in err) == (
        0,
        False,
        False,
        True,
    )
    assert f"--calibration {tmp_path / 'again'} --recompute-ratio 0.06" in out
    ours, theirs = (load_file(tmp_path / name) for name in ("again", "c.safetensors"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert not list(tmp_path.glob("*.work"))


def test_it_says_when_it_did_not_help_and_leaves_an_older_file(calibrate, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost.calibration.trainer.LEARNING_RATE", 1e-7)
    (tmp_path / "c.safetensors").write_text("older")
    logging.enable_progress_bar()
    code, out, err = calibrate(10, "--epochs", 1)
    assert "Loading weights" not in err
    assert (code, "did not clearly help, so no file was written" in out) == (1, True)
    assert (tmp_path / "c.safetensors").read_text() == "older"


def test_bad_input_is_refused(calibrate, tmp_path):
    (tmp_path / "taken.work").mkdir()
    (tmp_path / "taken.work" / "mine").touch()
    for flags, output, message in [
        ((), "c", "3 of the 4 distinct prompts used moved text"),
        ((), "no/c", "a folder that exists"),
        ((), "taken", "is in the way"),
        (("--calibration", "c"), "c", "cannot run with --calibration"),
        (("--warm", tmp_path / "absent"), "c", "absent: No such file"),
    ]:
        code, _, err = calibrate(3, *flags, output=output)
        assert (code, message in err) == (2, True), err
    assert (tmp_path / "taken.work" / "mine").exists()
