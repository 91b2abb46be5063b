"""Teach a small GPT to prefer answers in capitals, by direct preference optimization (DPO)."""

import argparse
import copy

import torch
from torch_gpt import batches, pretrained

import clopt.torch

PROMPT, BETA = 24, 0.1


def answer_log_probs(model, windows):
    """The log-probability of all that follows each window's prompt."""
    targets = windows[:, 1:].clone()
    targets[:, : PROMPT - 1] = -100
    result = clopt.torch.token_log_probs(model.features(windows), model.head.weight, targets)
    return result.log_probs.sum(1)


def margins(model, windows):
    """By how much the model prefers each answer in capitals to the same one as it was written."""
    chosen = windows.clone()
    answers = chosen[:, PROMPT:]
    answers[(answers >= ord("a")) & (answers <= ord("z"))] -= ord("a") - ord("A")
    return answer_log_probs(model, chosen) - answer_log_probs(model, windows)


@torch.no_grad()
def report(model):
    preferred = margins(model, next(batches(model.context, 256, held_out=True))) > 0
    print(f"Capitals are preferred in {preferred.float().mean():.0%} of held-out pairs.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
steps = parser.parse_args().steps

policy = pretrained(2 * steps)
reference = copy.deepcopy(policy).requires_grad_(False)
optimizer, data = clopt.torch.AdamW(policy.parameters(), 1e-3), batches(policy.context, 16, seed=1)
report(policy)
for _ in range(steps):
    windows = next(data)
    gain = margins(policy, windows) - margins(reference, windows)
    loss = -torch.nn.functional.logsigmoid(BETA * gain).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
report(policy)
