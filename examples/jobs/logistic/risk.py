"""Trains on four rows in five, and scores the model on the fifth."""

import numpy as np


def start(random):
    return {"slopes": random.normal(0, 0.01, 2), "intercept": np.zeros(())}


def rows_of(data, held_out):
    chosen = (np.arange(len(data["age"])) % 5 == 0) == held_out
    features = np.stack([(data["age"] - 60) / 15, (data["stay"] - 5) / 5], axis=1)
    return features[chosen], data["readmitted"][chosen]


def logits_and_loss(weights, features, labels):
    logits = features @ weights["slopes"] + weights["intercept"]
    return logits, np.mean(np.logaddexp(0, logits) - labels * logits)


def train(weights, data, config):
    features, labels = rows_of(data, held_out=False)
    for _ in range(5):
        logits, loss = logits_and_loss(weights, features, labels)
        errors = (1 / (1 + np.exp(-logits)) - labels) * config["learning_rate"] / len(labels)
        weights["slopes"] -= errors @ features
        weights["intercept"] -= errors.sum()
    return weights, len(labels), {"loss": loss}


def evaluate(weights, data):
    features, labels = rows_of(data, held_out=True)
    logits, loss = logits_and_loss(weights, features, labels)
    return {"loss": loss, "accuracy": np.mean((logits > 0) == labels)}, len(labels)
