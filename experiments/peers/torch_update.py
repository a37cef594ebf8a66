"""Updates a second of the paper's Atari network in PyTorch: 10 heads, batch 32, fused Adam."""

import copy

import torch
from timing import SETTINGS, report
from torch import nn

HEADS, BATCH, ACTIONS = 10, 32, 6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUT = torch.channels_last if SETTINGS["channels_last"] else torch.contiguous_format


class Ensemble(nn.Module):
    """The heads' first layers are one product, and their second layers one batched product."""

    def __init__(self) -> None:
        super().__init__()
        shapes = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
        self.torso = nn.Sequential(*(m for s in shapes for m in (nn.Conv2d(*s), nn.ReLU(True))))
        self.hidden = nn.Linear(3_136, HEADS * 512)
        self.kernel = nn.Parameter(torch.randn(HEADS, 512, ACTIONS) / 512**0.5)
        self.bias = nn.Parameter(torch.zeros(HEADS, 1, ACTIONS))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        features = self.torso(frames.to(torch.float32, memory_format=LAYOUT) / 255).flatten(1)
        if features.requires_grad:
            features.register_hook(lambda grad: grad / HEADS)
        hidden = self.hidden(features).relu().view(-1, HEADS, 512).transpose(0, 1)
        return torch.baddbmm(self.bias, hidden, self.kernel)


online = Ensemble().to(DEVICE, memory_format=LAYOUT)
target = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters(), 2.5e-4, fused=True)
obs, next_obs = torch.randint(256, (2, BATCH, 4, 84, 84), dtype=torch.uint8, device=DEVICE)
action = torch.randint(ACTIONS, (1, BATCH, 1), device=DEVICE).expand(HEADS, -1, -1)
mask = torch.ones(HEADS, BATCH, 1, device=DEVICE)


def updates() -> int:
    """A few masked double-Q updates."""
    for _ in range(4):
        with torch.no_grad():
            best = online(next_obs).argmax(2, keepdim=True)
            y = torch.randn(BATCH, 1, device=DEVICE) + 0.99 * target(next_obs).gather(2, best)
        errors = nn.functional.huber_loss(online(obs).gather(2, action), y, reduction="none")
        loss = (mask * errors).sum() / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    loss.item()  # Wait for a GPU.
    return 4


report(updates)
