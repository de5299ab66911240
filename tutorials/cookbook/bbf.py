"""BBF (Schwarzer et al., 2023): n falls from 10 to 3 while gamma rises from 0.97 to 0.997.

n and `1 - gamma` move exponentially over the 10,000 updates after each reset of the network.
"""

from rlblocks import FrameStack, NStep, presets


def make(capacity, **options):
    return presets.prioritized(capacity, n_step=10, gamma=0.97, frame_stack=4, **options)


def sample(buffer, batch_size, updates_since_reset):
    done = min(updates_since_reset / 10_000, 1)
    n, gamma = round(10 * 0.3**done), 1 - 0.03 * 0.1**done
    return buffer.sample(batch_size, readers=[NStep(n, gamma), FrameStack(4)])
