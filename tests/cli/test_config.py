"""Files of options: nothing in them is dropped or altered in silence."""

import pytest

from lora_grpo.cli import config
from lora_grpo.errors import RunError


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", r'system_prompt: "Use \boxed{}."', r"system_prompt: the backslash of \\boxed"),
        ("c.yaml", r'stop: ["\end{answer}"]', r"stop: the backslash of \\end"),
        ("c.yaml", r'system_prompt: "Use \sqrt{}."', "In single quotes, a backslash stays"),
        ("c.json", r'{"system_prompt": "Use \frac."}', r"the backslash of \\frac"),
        ("c.yaml", "seed: 1\nsystem_prompt: End with #### and the answer.", "line 2: .* cuts system_prompt .* quotes"),
        ("c.yaml", "system_prompt: Give the # of apples.", "cuts system_prompt"),
        ("c.yaml", "reply_prefix: ### Answer", "cuts reply_prefix"),
        ("c.yaml", "stop:\n  - END\n  - ####\n", "line 3: .* cuts stop"),
        ("c.yaml", "rewards: accuracy\nseed: 1\nrewards: format", "rewards is given twice"),
        ("c.yaml", "rewards: {format: 1, format: 2}", "format is given twice"),
        ("c.json", '{"seed": 1, "--seed": 2}', "--seed is given twice"),
    ],
)
def test_what_the_format_would_lose_is_a_stop(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=f"{name}.*{message}"):
        config.read(tmp_path / name)


COMMENTED = r"""
#### The model
lora_rank: 16 #small
system_prompt: Be brief, as in C#  # and a comment
#reply_prefix: So
reply_prefix: '#### \boxed{' ## quoted
prompt_template: |
  {question} #1
stop: # two of them
  - "\nQuestion:\tnext" # escapes
  - "\\frac"
"""


def test_comments_and_escapes_that_are_meant_keep_working(tmp_path):
    (tmp_path / "c.yaml").write_text(COMMENTED)
    assert config.read(tmp_path / "c.yaml") == {
        "lora_rank": "16",
        "system_prompt": "Be brief, as in C#",
        "reply_prefix": r"#### \boxed{",
        "prompt_template": "{question} #1\n",
        "stop": ["\nQuestion:\tnext", r"\frac"],
    }
