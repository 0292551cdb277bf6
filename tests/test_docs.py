"""The manual against the code: its links, its commands, its list of flags and its tutorial."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from itertools import pairwise

import flags_page
import pytest
import transformers
from markdown_it import MarkdownIt
from support import ROOT, metrics

from lora_grpo.cli import parser
from options import Options

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """(File, anchor) of each link and picture."""
    inline = [child for block in parsed(page) for child in block.children or ()]
    targets = [target for one in inline if (target := one.attrGet("href") or one.attrGet("src"))]
    return [
        ((page.parent / (file or page.name)).resolve(), anchor)
        for file, _, anchor in (t.partition("#") for t in targets)
    ]


def anchors(page):
    """As GitHub makes them."""
    headings = [text.content for opening, text in pairwise(parsed(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(text):
    """The flags of each command line that starts train_colocate.py."""
    lines = re.findall(r'(?m)python3? "?(?:\$ROOT/)?train_colocate\.py"? (.*)$', text.replace("\\\n", ""))
    return [shlex.split(line.replace("$ROOT/", "").replace('"$@"', ""), comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_have_real_flags(page):
    for file, anchor in links(page):
        assert file.exists() and (not anchor or anchor in anchors(file)), (file, anchor)
    for path in re.findall(r"\b(?:scripts|examples|tests|lora_grpo)/[\w./]+\.(?:py|sh|csv|jinja)\b", page.read_text()):
        assert (ROOT / path).exists()
    for words in commands(page.read_text()):
        if "--num_generations" not in words:  # which shows the error
            parser.flags(fields(Options), "", words)


def test_every_page_and_picture_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        if page.suffix == ".md":
            reached += {file for file, _ in links(page)} - set(reached)
    assert {file for file in ROOT.glob("docs/**/*") if file.is_file()} <= set(reached)


def test_the_pages_that_the_code_names_exist():
    folders = (ROOT / name for name in ("lora_grpo", "scripts", "examples"))
    files = [*ROOT.glob("*.py"), *(file for one in folders for file in one.rglob("*") if file.suffix in (".py", ".sh"))]
    named = {page for file in files for page in re.findall(r"docs/[\w/]+\.md", file.read_text())}
    assert len(named) > 5 and [page for page in named if not (ROOT / page).exists()] == []


def test_the_list_of_flags_is_current():
    assert flags_page.PAGE.read_text() == flags_page.page(), "run scripts/flags_page.py"
    assert all(f"| `--{option.name}" in flags_page.page() for option in fields(Options))


def test_the_tutorial_shows_its_scripts_commands_and_files():
    script = commands((ROOT / "examples/tickets.sh").read_text())
    assert len(script) == 5 and commands(TUTORIAL) == script
    files = "".join(file.read_text() for file in ROOT.glob("examples/tickets/*.*"))
    for block in re.findall(r"(?ms)^```\w+\n((?:ticket,|from typing).*?)^```", TUTORIAL):
        assert set(block.splitlines()) <= set(files.splitlines())


@pytest.mark.slow
def test_the_tutorial_runs_from_a_csv_to_an_exported_model(llama, tmp_path):
    tiny = f"--pretrain {llama} --max_steps 2 --max_eval_samples 4".split()
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([ROOT / "examples/tickets.sh", *tiny], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "model>" in done.stdout, done.stdout[-2000:] + done.stderr[-3000:]
    warm_up, out = tmp_path / "runs/tickets_warm_up", tmp_path / "runs/tickets"
    assert metrics(warm_up)[-1]["actor/grad_norm"] > 0 and "rollout/reward_routed/team" in metrics(out)[-1]
    assert "routed" in (out / "report.html").read_text()
    assert json.loads((out / "options.json").read_text())["lora_rank"] == 16  # the warm-up's
    chat = [{"role": "user", "content": "Hello"}]
    served = transformers.AutoTokenizer.from_pretrained(out / "merged").apply_chat_template(chat, tokenize=False)
    assert "Route the ticket" in served
    merged, base = (transformers.AutoModelForCausalLM.from_pretrained(one) for one in (out / "merged", llama))
    assert not merged.model.layers[0].mlp.up_proj.weight.equal(base.model.layers[0].mlp.up_proj.weight)
