"""Trains a PyTorch model with BatchNorm under encryption. PyTorch is not one of fedcomp's needs.

    python -m examples.learning.train_pytorch

The state dict's names tell fedcomp that `running_mean` and `running_var` are buffers, and its
dtype that `num_batches_tracked` is a counter. They are averaged, and the optimiser steps the rest.
"""

import torch
from torch import nn

import fedcomp as fc
from examples.learning import digits


def build(weights=None):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
    )
    if weights is not None:
        model.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    return model


def weights_of(model):
    return {name: value.cpu().numpy() for name, value in model.state_dict().items()}


def tensors(data):
    return torch.as_tensor(data["x"]).permute(0, 3, 1, 2), torch.as_tensor(data["y"]).long()


def train(weights, data):
    model, (x, y), total = build(weights), tensors(data), 0.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for rows in torch.randperm(len(y)).split(16):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        total += loss.item() * len(rows)
    return weights_of(model), len(y), {"loss": total / len(y)}


def evaluate(weights, data):
    model, (x, y) = build(weights).eval(), tensors(data)
    with torch.no_grad():
        return {"accuracy": (model(x).argmax(1) == y).float().mean().item()}, len(y)


def main():
    sites, test = digits.load()
    process = fc.learning.federated_averaging(
        train, weights_of(build()), metrics=["loss"], optimizer=fc.learning.SGD(momentum=0.5)
    )
    with fc.local_context(fc.fhe_pipeline()):
        state, history = fc.learning.fit(
            process, sites, rounds=6, evaluate=lambda state: evaluate(state.weights, test)[0]
        )
    print(f"Test accuracy: {history[-1]['eval_accuracy']:.1%}")
    return state, history


if __name__ == "__main__":
    main()
