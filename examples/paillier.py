"""Adds Paillier sums to fedcomp, from outside it. docs/extending.md walks through this file.

It needs `pip install phe`. It shows the interface, and is far slower than the built-in sums.
"""

import itertools

import numpy as np
import phe

import fedcomp as fc
from fedcomp.protocols import (
    SUMMANDS,
    TOTALS,
    Aggregator,
    Cost,
    Effect,
    Kind,
    Phase,
    Role,
    Running,
    SumProtocol,
    command,
)

KEY_BITS = 2048
WIDTH = 2 * KEY_BITS // 8  # A ciphertext is a number modulo the key's square.

SECRET_KEY = Kind("secret key", secret=True)
PUBLIC_KEY = Kind("public key", public=True)
CIPHERTEXT = Kind("ciphertext")


def pack(numbers):
    return CIPHERTEXT.pack(b"".join(number.to_bytes(WIDTH) for number in numbers))


def unpack(message, spec):
    [data] = CIPHERTEXT.unpack(message)
    if len(data) != WIDTH * spec.size:
        raise fc.CryptoError("A Paillier message has the wrong length for its sum.")
    return [int.from_bytes(data[start : start + WIDTH]) for start in range(0, len(data), WIDTH)]


def checked_key(frame, spec, message):
    """The server relays the key, and could otherwise swap in one of its own."""
    modulus, signature = PUBLIC_KEY.unpack(message, 2)
    frame.verify(spec, modulus, signature)
    return phe.PaillierPublicKey(int.from_bytes(modulus))


@command(Role.KEYHOLDER, gives=[SECRET_KEY, PUBLIC_KEY], says="makes a Paillier key")
def make_key(frame, spec):
    public, secret = phe.generate_paillier_keypair(n_length=KEY_BITS)
    modulus = public.n.to_bytes(KEY_BITS // 8)
    return secret, PUBLIC_KEY.pack(modulus, frame.sign(spec, modulus))


@command(
    Role.CLIENT,
    takes=[PUBLIC_KEY.received, SUMMANDS],
    gives=[CIPHERTEXT],
    effects=Effect.UPLOADS,
    says=lambda spec: f"encrypts {spec} for a sum, under the key holder's Paillier key",
)
def encrypt(frame, spec, message, *values):
    key = checked_key(frame, spec, message)
    pairs = zip(spec.fields, values, strict=True)
    steps = [count for field, value in pairs for count in field.to_integers(value)]
    return [pack(key.raw_encrypt(count % key.n) for count in steps)]


class Product(Aggregator):
    """Multiplying Paillier ciphertexts adds what they hold."""

    def __init__(self, key, spec):
        self.key, self.spec, self.numbers = key, spec, [1] * spec.size

    def add(self, client, upload):
        pairs = zip(self.numbers, unpack(upload[0], self.spec), strict=True)
        self.numbers = [mine * theirs % self.key.nsquare for mine, theirs in pairs]

    def finish(self, last):
        return [pack(self.numbers)]

    def partial(self):
        return [pack(self.numbers)]

    def merge(self, count, totals):
        self.add("a group", totals)


@command(
    Role.SERVER,
    takes=[PUBLIC_KEY],
    gives=[Running(upload=[CIPHERTEXT], results=[CIPHERTEXT])],
    effects=Effect.MERGES,
    says="starts a product of ciphertexts",
)
def start(frame, spec, message):
    return [Product(checked_key(frame, spec, message), spec)]


@command(
    Role.KEYHOLDER,
    takes=[SECRET_KEY, CIPHERTEXT.received],
    gives=[TOTALS],
    effects=Effect.OPENS,
    says="decrypts a Paillier sum",
)
def decrypt(frame, spec, key, message):
    modulus = key.public_key.n
    residues = map(key.raw_decrypt, unpack(message, spec))
    totals = (total - modulus if total > modulus // 2 else total for total in residues)
    return [f.from_integers(list(itertools.islice(totals, f.type.size))) for f in spec.fields]


class PaillierSums(SumProtocol):
    name, title = "paillier", "Paillier"
    commands = (make_key, encrypt, start, decrypt)
    trust = (
        "Under Paillier the server must follow the protocol, and not collude with the key holder.",
    )

    def schedule(self, plan, job):
        spec, number = job.spec, job.round
        setup, keyholder = plan.turn(0, Phase.KEYHOLDER), plan.turn(number, Phase.KEYHOLDER)
        server, clients = plan.turn(number, Phase.PREPARE), plan.turn(number, Phase.CLIENTS)
        secret, public = setup.add(make_key, spec)
        public = setup.send(public)
        [running] = server.add(start, spec, public)
        [upload] = clients.add(encrypt, spec, server.send(public), *job.values)
        [total] = plan.fold(number, running, [clients.send(upload)])
        total = plan.turn(number, Phase.FINISH).send(total)
        opened = keyholder.add(decrypt, spec, secret, total, **job.opening)
        return [keyholder.send(value) for value in opened]

    def check(self, spec, clients):
        for field in spec.fields:
            # Room for a sign, and for the million clients that a sum may have.
            if field.largest_integer.bit_length() + 22 > KEY_BITS:
                raise fc.CompileError(f"{field.label} is too wide for Paillier. Give it bounds.")

    def cost(self, spec, clients):
        return Cost(WIDTH * spec.size, f"Paillier, {WIDTH} bytes a value")


fc.protocols.register(PaillierSums())


@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def mean_temperature(readings):
    return fc.federated_mean(readings)


policy = fc.Encryption(sums="paillier")

if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline(policy)):
        print("The mean:", mean_temperature([-3.5, 20.25, 13.25]))
    print(fc.explain(mean_temperature, policy))
