"""The server of the masking protocol, for one round. It works from its view alone."""

from collections import defaultdict
from collections.abc import Container, Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedmm_audit.secure_sum import shamir
from fedmm_audit.secure_sum.encoding import Words
from fedmm_audit.secure_sum.graph import Ring
from fedmm_audit.secure_sum.masks import Mask, apply_masks, derive_pairwise_mask
from fedmm_audit.secure_sum.messages import PublicKeys, RevealedShares, ServerView, UnmaskRequest
from fedmm_audit.secure_sum.rounds import ProtocolAbort, require_quorum


class Server:
    def __init__(self, ring: Ring, binding: bytes = b"") -> None:
        self._binding = binding
        self._ring = ring
        self._plan = ring.plan
        self.view = ServerView(ring.positions)

    def route_keys(self, keys: dict[int, PublicKeys]) -> dict[int, dict[int, PublicKeys]]:
        """For each sender, its neighbours' public keys."""
        self.view.public_keys = keys
        require_quorum(len(keys), self._plan.threshold)
        return {
            client: {peer: keys[peer] for peer in self._filter_neighbours(client, keys)}
            for client in keys
        }

    def route_shares(self, sent: dict[int, dict[int, bytes]]) -> dict[int, dict[int, bytes]]:
        """For each sender, the ciphertexts addressed to it."""
        self.view.ciphertexts = sent
        require_quorum(len(sent), self._plan.threshold)
        return {
            client: {peer: sent[peer][client] for peer in self._filter_neighbours(client, sent)}
            for client in sent
        }

    def collect_vectors(self, masked: dict[int, Words]) -> None:
        self.view.masked = masked
        require_quorum(len(masked), self._plan.threshold)

    def request_unmasking(self, present: Iterable[int]) -> UnmaskRequest:
        """Flag the contributors and the `present` clients. Each client checks the quorum."""
        cohort = np.arange(self._plan.clients)
        return UnmaskRequest(
            np.isin(cohort, list(self.view.masked)), np.isin(cohort, list(present))
        )

    def unmask_sum(self, revealed: dict[int, RevealedShares]) -> Words:
        """The contributors' sum."""
        self.view.revealed = revealed
        require_quorum(len(revealed), self._plan.threshold)
        masks = self._derive_cancelling_masks()
        total = np.zeros_like(next(iter(self.view.masked.values())))
        for vector in self.view.masked.values():
            total += vector
        apply_masks(total[np.newaxis], [masks])
        return total

    def _derive_cancelling_masks(self) -> list[Mask]:
        view = self.view
        shares: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        for holder, revealed in view.revealed.items():
            for owner, share in (revealed.seeds | revealed.mask_keys).items():
                shares[owner][holder] = share
        masks = []
        for owner in view.ciphertexts:
            if owner in view.masked:
                masks.append(Mask(self._recover_secret(shares[owner]), subtract=True))
            elif peers := self._filter_neighbours(owner, view.masked):
                # Apply the dropout's pairwise masks, which cancel those of its neighbours.
                key = X25519PrivateKey.from_private_bytes(self._recover_secret(shares[owner]))
                masks += [
                    derive_pairwise_mask(key, view.public_keys[p].mask, owner, p, self._binding)
                    for p in peers
                ]
        return masks

    def _recover_secret(self, shares: dict[int, bytes]) -> bytes:
        if len(shares) < self._plan.shares_needed:
            raise ProtocolAbort("too few of one client's neighbours remain to remove its masks")
        return shamir.recover_secret(shares, self._plan.shares_needed)

    def _filter_neighbours(self, client: int, candidates: Container[int]) -> list[int]:
        return [peer for peer in self._ring.get_neighbours(client) if peer in candidates]
