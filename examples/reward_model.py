"""Make a toy reward model in seconds: python examples/reward_model.py FOLDER

It is SmolLM2-135M with a linear head, fitted by ridge regression to like a reply that is a bare number.
`reward_model.sh` trains against it.
"""

import sys

import torch
import transformers

_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LIKED = ("{c}", "{c}.")
_DISLIKED = ("{a} + {b} = {c}", "The answer is {c}.", "To find {a} + {b}, we need to", "{a} + {b}", "What is {a}?", "")


@torch.no_grad()
def _write(folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_BASE)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_BASE, num_labels=1, dtype=torch.float32)
    features, scores = [], []
    for a, b in ((3, 4), (12, 29), (25, 7), (18, 16), (9, 21), (30, 2)):
        for reply in (*_LIKED, *_DISLIKED):
            texts = {"system": "Answer briefly.", "user": f"What is {a} + {b}?", "assistant": reply}
            chat = [{"role": role, "content": text.format(a=a, b=b, c=a + b)} for role, text in texts.items()]
            inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
            features.append(model.model(**inputs).last_hidden_state[0, -1])
            scores.append(float(reply in _LIKED))
    x, y = torch.stack(features), torch.tensor(scores)
    model.score.weight[0] = x.T @ torch.linalg.solve(x @ x.T + 10 * torch.eye(len(x)), y)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    _write(sys.argv[1])
