"""Low-rank adapters (Hu et al., 2021) and a new classifier, on a frozen encoder.

It needs PyTorch and transformers. Each site downloads all-MiniLM-L6-v2 (Apache-2.0, 90 MB) from
Hugging Face on first use.
"""

import functools

import torch
import transformers

import fedcomp as fc

NAME = "sentence-transformers/all-MiniLM-L6-v2"
RANK, SCALE = 4, 4.0


class Adapted(torch.nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = torch.nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = torch.nn.Linear(RANK, frozen.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.frozen(inputs) + SCALE * self.up(self.down(inputs))


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def tokenize(data):
    texts = [text.decode() for text in data["text"]]
    tokens = tokenizer()(texts, padding=True, truncation=True, return_tensors="np")
    return {**tokens, "labels": data["label"]}


@fc.learning.torch_trainer(
    optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-3),
    epochs=2,
    batch_size=8,
    metrics=["loss", "accuracy"],
    dataset=tokenize,
)
def classifier():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=3)
    model.requires_grad_(False)
    # Its uniform draws need no logarithm, whose last bit can differ between processors.
    model.classifier = torch.nn.Linear(model.config.hidden_size, 3)
    for layer in model.bert.encoder.layer:
        attention = layer.attention.self
        attention.query, attention.value = Adapted(attention.query), Adapted(attention.value)
    return model
