"""What the console shows of a run: its progress on a terminal, and a line a step."""

import os
import pty
import re
import sys
import termios
import threading
from contextlib import contextmanager, suppress
from statistics import fmean

from support import REWARD, metrics, replies, run

from lora_grpo import progress
from lora_grpo.logs import log


@contextmanager
def terminal(monkeypatch):
    """Standard output goes to a real pseudo-terminal. Gives a function that returns all that it has been sent."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    received = bytearray()

    def read():
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                received.extend(chunk)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with open(theirs, "w", encoding="utf-8") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        yield lambda: received.decode(errors="replace")
    reader.join()
    os.close(ours)


def screen(sent):
    """The lines that remain in sight, where a carriage return writes over what was there."""
    lines = []
    for line in sent.split("\n"):
        shown = ""
        for piece in line.split("\r"):
            shown = piece + shown[len(piece) :]
        lines.append(shown.rstrip())
    return lines


def without_figures(lines):
    return [re.sub(r"[\d.]+(e-\d+)?", "N", line).rstrip() for line in lines]


def test_a_terminal_shows_each_stage_and_keeps_just_what_a_log_holds(llama, tmp_path, monkeypatch, capsys):
    more = "--max_steps 2 --eval_steps 2 --max_eval_samples 5 --max_samples 9"
    run(llama, tmp_path / "1", more)
    log = capsys.readouterr().out
    with terminal(monkeypatch) as sent:
        run(llama, tmp_path / "2", more)
    assert "\r" not in log and without_figures(screen(sent())) == without_figures(log.split("\n"))
    for stage in (
        "loading of the weights",
        r"evaluation of step 0 [^\r]* \d/5 groups",
        r"sampling of step \d [^\r]* \d/3 groups",
        r"training of step \d [^\r]* \d/\d passes",
    ):
        assert re.search(rf"\r{stage}", sent()), stage


def test_only_the_first_rank_draws(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with terminal(monkeypatch) as sent:
        progress.now_in("the wait")
    assert not sent()


def test_a_steps_line_has_each_reward_and_a_mean_that_outlasts_a_resume(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(log, "WINDOW", 2)
    more = f"--rewards {REWARD} format=0.5 --load_checkpoint --max_samples 9"
    run(llama, tmp_path, f"{more} --max_steps 2")
    run(llama, tmp_path, more)
    printed, rewards = capsys.readouterr().out, [[r["reward"] for r in replies(tmp_path, step)] for step in (2, 3)]
    cut, entropy = fmean(not r["finished"] for r in replies(tmp_path, 3)), metrics(tmp_path)[2]["actor/entropy"]
    [line] = re.findall(r"(?m)^step 3/3.*", printed)
    now = fmean(rewards[1])
    assert f"  reward {now:.3f} (mean {fmean(sum(rewards, [])):.3f})  score {now:.2f}  format 0.00  length" in line
    assert f"  cut {cut:.0%}  " in line and f"  entropy {entropy:.2f}  " in line


def test_the_line_of_a_warm_up_and_of_episodes():
    rows = [{"step": step, "actor/nll": nll, "time/step": 30} for step, nll in ((1, 3.0), (2, 1.0))]
    assert log.step_line(rows, 5, True) == "step 2/5  nll 1.000 (mean 2.000)  30.0 s  about 0:01:30 left"
    tags = {"reward": 1, "reward_environment": 1, "reward_environment/success": 0.5, "reward_failures": 0.25}
    row = {f"rollout/{tag}": value for tag, value in (tags | {"turns": 2.5, "reward/a": 1, "reward_std": 0}).items()}
    line = log.step_line([row | {"step": 1, "time/step": 1}], 1, True)
    assert "(mean 1.000)  environment 1.00  success 0.50  failed 25%  turns 2.5  1.0 s" in line
