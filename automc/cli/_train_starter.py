"""Trains the starter's model. It stands apart so that only `automc init` imports torch for it."""

import torch
from torch.nn.functional import cross_entropy

from automc.cli.starter.data import load
from automc.cli.starter.model import DigitsNet
from automc.models import save_weights

_EPOCHS = 4
_BATCH_SIZE = 32


def train_starter() -> tuple[bytes, float]:
    """The starter's weights, from its train split alone, and their validation accuracy."""
    splits = load()
    images, labels = splits["train"].images, splits["train"].labels
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = DigitsNet()
        batches = [batch for _ in range(_EPOCHS) for batch in torch.randperm(len(labels)).split(_BATCH_SIZE)]
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=len(batches), pct_start=0.2)
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    validation = splits["validation"]
    with torch.no_grad():
        correct = model.eval()(validation.images).argmax(dim=1) == validation.labels
    return save_weights(model), 100 * correct.float().mean().item()
