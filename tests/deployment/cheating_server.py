"""A server that follows no protocol: it asks real parties for whatever a test tells it to.

It is given the BFV secret key, which a crafted ciphertext could get it. So under either scheme it
holds each upload and release as plain words, and only the masks protect the sites.
"""

import secrets

import attrs
import numpy as np
import seal
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import fedcomp as fc
from fedcomp.crypto import bfv
from fedcomp.crypto.bfv.messages import Kind as BfvKind
from fedcomp.crypto.bfv.ring import ring_for
from fedcomp.crypto.masks import seeds, streams, vectors
from fedcomp.deployment.messages import Task
from fedcomp.deployment.transport import framing
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.scope import key_scope
from fedcomp.executors.threads import run_blocking
from fedcomp.plans import basic
from fedcomp.plans.command import Effect
from fedcomp.plans.payloads import Opaque
from fedcomp.plans.roles import Role
from fedcomp.wire import encode_plan
from tests.deployment.timing import gather

# Each value is then one word, which holds the value itself.
BOUNDS = fc.Bounds(0, 2**32)
X = fc.SiteData("x")


class RefusedError(Exception):
    """Its text is the reason in the party's own log."""


def _actions(view, number, command):
    return [a for n, _, a in view.actions() if n == number and a.command == command]


class Cheat:
    """One call. Unless a test says otherwise, it begins as an honest server would."""

    def __init__(self, deployment, context, computation, sums, *, begin=True, **policy):
        self.deployment, self.context, self.is_bfv = deployment, context, sums == "bfv"
        policy = fc.Encryption(sums=sums, bounds={"values": BOUNDS}, **policy)
        self.plan = fc.ir.lower(fc.fhe_pipeline(policy)(computation))
        self.id, self.salt = secrets.token_hex(16), secrets.token_bytes(32)
        self.keyholder_view = self.plan.views[Role.KEYHOLDER]
        self.answers, self.keys = {}, {}
        if self.plan.specs:
            self.spec, invited = self.plan.specs[0], len(deployment.sites)
            self.layout = self.spec.layout(invited, 2) if self.is_bfv else None
            self.shape = self.layout.shape if self.is_bfv else self.spec.shape(invited, 2)
            self.modulus = self.shape.lanes[0].modulus
            if begin:
                self.begin()

    def ask(self, name, number, values, plan=None, receipts=()):
        gather(self.context, name)
        encoded, invited = plan and encode_plan(plan), len(self.deployment.sites)
        task = Task(self.id, number, encoded, values, receipts, invited=invited, salt=self.salt)
        sender = self.context.executor_factory._server._sender
        answer = run_blocking(sender.ask(name, task, framing.FROM_KEYHOLDER))
        if answer.refusal:
            raise RefusedError(self.deployment.audit(name, "declined")[-1]["reason"])
        return answer

    def begin(self):
        """Has the key holders make this call's keys, and takes the secrets that they leak."""
        folder, self.secrets = self.deployment.folder, {}
        for name in self.deployment.keyholders:
            answer = self.ask(name, 0, {}, self.keyholder_view)
            self.keys[name] = answer.values[min(answer.values, key=lambda v: int(v[1:]))].parts
            self.secrets[name] = hpke.MLKEM768X25519PrivateKey(
                MLKEM768PrivateKey.from_seed_bytes((folder / f"{name}.lattice").read_bytes()),
                X25519PrivateKey.from_private_bytes((folder / f"{name}.curve").read_bytes()),
            )
        if self.is_bfv:
            self.ring, secret = ring_for(self.layout.key_spec[0]), seal.SecretKey()
            self.public = bfv.PublicKeys.load(self.layout.key_spec, self.keys["keyholder"][0])
            if len(set(self.plan.specs)) == 1:
                secret.load(self.ring.context, str(folder / "keyholder.bfv"))
                self.decryptor = seal.Decryptor(self.ring.context, secret)

    def upload(self, *sites, data=X, broadcast=None, keys=None, number=1):
        view, values = self.plan.views[Role.CLIENT], {"input0": data} if number == 1 else {}
        parts = tuple(part for each in (keys or self.keys).values() for part in each)
        for action in _actions(view, number, basic.receive):
            is_key = isinstance(action.target, str)
            value = Opaque(action.target, parts) if is_key else np.array(broadcast, np.int64)
            values[action.results[0]] = value
        for site in sites or self.deployment.sites:
            self.answers[site] = self.ask(site, number, values, view if number == 1 else None)

    def parts(self, site):
        [upload] = self.answers[site].values.values()
        return upload.parts

    def seed(self, site, keyholder):
        return self.parts(site)[1 + self.deployment.keyholders.index(keyholder)]

    def word(self, *sites):
        """The masked sum of these sites' values."""
        return sum(map(self._word, sites))

    def _word(self, site):
        if not self.is_bfv:
            return int(self.shape.read(vectors.Kind.MASKED, self.parts(site)[0])[1][0][0])
        block = self.layout.read(self.parts(site)[0], BfvKind.UPLOAD, None)[1][0]
        return int(self.ring.slots(self.decryptor.decrypt(self.ring.load_ciphertext(block)))[0])

    def release(self, keyholder, cohort, sealed=None, ciphertext=None):
        """The key holder's mask on the cohort's sum. Under BFV, less what `ciphertext` holds."""
        parts = [self.seed(site, keyholder) for site in cohort] if sealed is None else sealed
        decrypts = self.is_bfv and keyholder == "keyholder"
        if decrypts:
            total = bfv.Accumulator(self.layout, self.public)
            zeros = [field.range.low for field in self.layout.fields]  # Words of zero.
            while total.count < len(cohort):
                first = ciphertext if not total.count else None
                total.add(first or bfv.encrypt(self.layout, self.public, zeros))
            masked, servers_seed = total.masked()
            parts = [masked, *parts]
        [wanted] = _actions(self.keyholder_view, 1, basic.receive)
        message = {wanted.results[0]: Opaque(wanted.target, tuple(parts))}
        receipts = tuple(self.answers[site].receipt for site in cohort)
        [reply] = self.ask(keyholder, 1, message, receipts=receipts).values.values()
        if decrypts:
            return -int(
                bfv.without_servers_mask(self.layout, reply.parts[0], servers_seed)[0][0][0]
            )
        return int(self.shape.read(vectors.Kind.RELEASE, reply.parts[0])[1][0][0])

    def releases(self, cohort, sealed=lambda keyholder: None):
        return sum(self.release(name, cohort, sealed(name)) for name in self.deployment.keyholders)

    def open(self, cohort):
        return (self.word(*cohort) - self.releases(cohort)) % self.modulus

    def binding(self, site, keyholder, claims):
        roster = Kit.load(self.deployment.kit("server"), "server").roster.members
        scope = key_scope(roster, self.id, self.plan, reuse_keys=False)
        occasion = seeds.Occasion(scope, self.id, 1, self.spec.digest, self.shape.packing.digest)
        return seeds._binding(site, keyholder, occasion, claims)

    def stolen_mask(self, site, keyholder, secret=None):
        """One site's mask for a key holder that has given the server its key."""
        sealed = seeds.SealedSeed.parse(self.seed(site, keyholder))
        binding = self.binding(site, keyholder, sealed.claims)
        seed = seeds._SUITE.decrypt(sealed.sealed, secret or self.secrets[keyholder], binding)
        rows = self.shape.zeros()
        streams.add_masks(self.shape.lanes, rows, [seed])
        return int(rows[0][0])

    def signed_by(self, accomplice, site, keyholder):
        """`site`'s sealed seed, which another site passes off as its own."""
        sealed = seeds.SealedSeed.parse(self.seed(site, keyholder))
        key = Kit.load(self.deployment.kit(accomplice), "site").identity.signing_key
        signature = key.sign(self.binding(accomplice, keyholder, sealed.claims) + sealed.sealed)
        return seeds._MESSAGE.pack(*sealed.claims, signature, sealed.sealed) + accomplice.encode()

    def open_to_the_server(self):
        self.keyholder_view = opening_to_the_server(self.keyholder_view)


def opening_to_the_server(view):
    """Edits the key holders' plan, so that they send round 1's release unsealed."""
    received, opening, *_ = view.rounds[1].phases[-1]
    assert Effect.OPENS in opening.command.effects
    operands = (attrs.evolve(opening.args[0], id=opening.results[0]),)
    kind = opening.command.gives[0].name
    sending = attrs.evolve(opening, command=basic.send, target=kind, args=operands, kwargs=())
    phases = (
        *view.rounds[1].phases[:-1],
        (received, opening, attrs.evolve(sending, results=("leak",))),
    )
    rounds = (view.rounds[0], attrs.evolve(view.rounds[1], phases=phases))
    return attrs.evolve(view, rounds=rounds)
