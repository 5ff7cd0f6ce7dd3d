"""Fine-tunes part of a pretrained Hugging Face model, in a simulation or at real sites.

    python -m examples.learning.fine_tune runs/messages [--kit kits/server] [--save-plans]

docs/learning.md shows how the sites approve the plans and start.
"""

import argparse
from pathlib import Path

import fedcomp as fc
from examples.learning import messages
from examples.learning.text_model import DATA_TYPE, classifier


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kit", help="the server's kit; sites register their data as 'messages'")
    parser.add_argument("--save-plans", action="store_true", help="for the sites to approve")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    pipeline, (sites, test) = fc.fhe_pipeline(fc.Encryption(sums="masks")), messages.load()
    process = fc.learning.federated_averaging(classifier, data_type=DATA_TYPE)
    if options.save_plans:
        options.directory.mkdir(parents=True, exist_ok=True)
        for name, plan in process.plans(fc.local_context(pipeline)).items():
            fc.save(plan, options.directory / f"{name}.plan")
        return None

    def score(state):
        return classifier.evaluate(state.weights, test)[0]

    print(f"Test accuracy before: {score(process.initialize())['accuracy']:.1%}")
    with fc.remote_context(options.kit, pipeline) if options.kit else fc.local_context(pipeline):
        state, history = fc.learning.fit(
            process,
            fc.SiteData("messages") if options.kit else sites,
            options.rounds,
            directory=options.directory,
            evaluate=score,
            config=lambda round: {"learning_rate": 5e-4 * 0.8 ** (round - 1)},
        )
    print(f"Test accuracy after: {history[-1]['eval_accuracy']:.1%}")
    classifier.model(state.weights).save_pretrained(options.directory / "pretrained")
    return state, history


if __name__ == "__main__":
    main()
