"""A full ring as one would write it in torch for one agent: no ids, checks or gaps."""

import torch
from torch import Tensor

from benchmarks.agents import GAMMA, Agent
from benchmarks.workloads import ALPHA, BETA, Rows


class TorchRing:
    """Takes every stream's next steps in turn, and is sampled only once it is full."""

    def __init__(self, agent: Agent, rows: Rows) -> None:
        self.agent, self.capacity = agent, agent.steps_held * agent.streams
        self.fields = {k: v.new_zeros(self.capacity, *v.shape[1:]) for k, v in rows.items()}
        device = rows["reward"].device
        self.head = torch.zeros((), dtype=torch.int64, device=device)
        self.ramp = torch.arange(self.capacity, device=device)
        self.offsets = torch.arange(1 - agent.stack, agent.n_step, device=device) * agent.streams
        self.powers = GAMMA ** torch.arange(agent.n_step + 1.0, device=device)
        self.mass, self.highest = torch.ones_like(self.ramp).double(), self.powers[0].double()
        # The oldest rows have lost their earlier frames, and the newest wait for later steps.
        self.oldest, self.newest = ((n - 1) * agent.streams for n in (agent.stack, agent.n_step))

    def extend(self, rows: Rows) -> None:
        slots = (self.ramp[: len(rows["reward"])] + self.head) % self.capacity
        for name, values in rows.items():
            self.fields[name].index_copy_(0, slots, values)
        self.head += len(slots)
        if self.agent.prioritized:
            self.mass.index_copy_(0, slots, self.highest.expand(len(slots)))

    def sample(self) -> Rows:
        count, weights = self.agent.sampled, {}
        if self.agent.prioritized:
            mass = self.mass
            if edge := self.newest + self.oldest:
                unready = (self.ramp[:edge] + (self.head - self.newest)) % self.capacity
                mass = mass.index_fill(0, unready, 0)
            sums = mass.cumsum(0)
            slots = torch.searchsorted(sums, (1 - torch.rand(count, device=sums.device)) * sums[-1])
            weights = {"weights": ((mass[slots].min() / mass[slots]) ** BETA).float()}
        else:
            ages = self.oldest, self.capacity - self.newest
            slots = torch.randint(*ages, (count,), device=self.head.device) + self.head
            slots %= self.capacity
        return self._read(slots) | weights | {"slots": slots}

    def update(self, slots: Tensor, priorities: Tensor) -> None:
        mass = (priorities.double() + 1e-6) ** ALPHA
        self.mass[slots] = mass
        self.highest.clamp_(min=mass.max())

    def _read(self, slots: Tensor) -> Rows:
        fields, own, n_step = self.fields, self.agent.stack - 1, self.agent.n_step
        if n_step == 1 and not own:
            return {name: values[slots] for name, values in fields.items()}
        window = (slots[:, None] + self.offsets) % self.capacity
        ended = fields["terminated"][window] | fields["truncated"][window]
        real = ended[:, own:].cumsum(1) <= ended[:, own:]
        steps = real.sum(1)
        last = (slots + (steps - 1) * self.agent.streams) % self.capacity
        batch = {name: fields[name][last] for name in ("next_obs", "terminated", "truncated")}
        batch["action"] = fields["action"][slots]
        batch["reward"] = (fields["reward"][window[:, own:]] * self.powers[:-1] * real).sum(1)
        batch["discount"] = self.powers[steps] * ~batch["terminated"]
        if not own:
            return batch | {"obs": fields["obs"][slots]}
        places = self.ramp[: own + 1]
        first = (ended[:, :own] * places[1:]).amax(1, keepdim=True)
        earlier = fields["obs"][window.gather(1, (places[:-1] + steps[:, None]).maximum(first))]
        batch["next_obs"] = torch.cat([earlier, batch["next_obs"][:, None]], 1)
        return batch | {"obs": fields["obs"][window.gather(1, places.maximum(first))]}
