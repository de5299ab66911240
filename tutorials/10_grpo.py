"""GRPO with group replay: a tiny language model learns to count down from a number, and to stop.

Generating is what costs most in training a language model. So each group of completions is kept
for a few versions of the policy, and learned from again. `cookbook/grpo.py` has the buffer.
"""

import argparse
import runpy
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that everything runs")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
HIGHEST, versions = (4, 45) if args.quick else (9, 100)
END, PROMPTS, GROUP, OLDEST, UPDATES = 0, 8, 8, 4, 4
torch.set_num_threads(1)
recipe = runpy.run_path(str(Path(__file__).parent / "cookbook" / "grpo.py"))


# 1. The task. After the prompt 3, the right completion is 2, 1 and the token END, which is 0.
def reward(number, completion):
    """The share of the answer that came before the first mistake."""
    right = completion[:number] == torch.arange(number - 1, -1, -1)[: len(completion)]
    return right.cumprod(0).sum().item() / number


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(HIGHEST + 1, 32), nn.Linear(32, HIGHEST + 1)
        self.rnn = nn.GRU(32, 32, batch_first=True)

    def forward(self, tokens, state=None):
        features, state = self.rnn(self.embed(tokens), state)
        return self.head(features).log_softmax(-1), state


@torch.no_grad()
def generate(model, prompts):
    """For prompts `[n, 1]`, a list of completions of any length, and their log-probabilities."""
    tokens, state, steps = prompts, None, []
    for _ in range(HIGHEST):
        logits, state = model(tokens, state)
        tokens = logits[:, 0].exp().multinomial(1)
        steps.append((tokens, logits[:, 0].gather(1, tokens)))
    tokens, logprobs = (torch.cat(each, 1) for each in zip(*steps, strict=True))
    lengths = ((tokens[:, :-1] != END).cumprod(1).sum(1) + 1).tolist()
    return [[row[:n] for row, n in zip(each, lengths, strict=True)] for each in (tokens, logprobs)]


# 2. The clipped loss. The buffer has padded the rows, and their lengths give the mask.
def loss(model, batch):
    prompt, completion, old = (batch[n].flatten(0, 1) for n in ("prompt", "completion", "logprobs"))
    logits = model(torch.cat([prompt, completion[:, :-1]], 1))[0]
    ratio = (logits.gather(2, completion[..., None])[..., 0] - old).exp()
    advantage = batch.advantage.view(-1, 1)
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return -gain[torch.arange(completion.shape[1]) < batch.completion_length.view(-1, 1)].mean()


# 3. Each version generates a few groups. Those whose rewards are all equal teach nothing, and are
# dropped. With replay, recent groups take their place, and each is learned from several times.
def train():
    torch.manual_seed(args.seed)
    model, buffer = Model(), recipe["make"](64, GROUP, seed=args.seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003, fused=True)
    for version in range(versions):
        prompts = torch.randint(1, HIGHEST + 1, (PROMPTS, 1))
        completions, logprobs = generate(model, prompts.repeat_interleave(GROUP, 0))
        for at, prompt in enumerate(prompts):
            own = slice(at * GROUP, (at + 1) * GROUP)
            rewards = [reward(int(prompt), each) for each in completions[own]]
            recipe["add_group"](buffer, prompt, completions[own], logprobs[own], rewards, version)
        for _ in range(UPDATES):
            if (batch := recipe["sample"](buffer, PROMPTS, version - OLDEST)) is not None:
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
    return model


def share_right(model):
    numbers = torch.arange(500) % HIGHEST + 1
    pairs = zip(numbers.tolist(), generate(model, numbers[:, None])[0], strict=True)
    return sum(reward(*pair) == 1 for pair in pairs) / len(numbers)


print(f"Untrained: {share_right(Model()):.0%} of the answers are right")
print(f"With replay: {share_right(train()):.0%} of the answers are right")
