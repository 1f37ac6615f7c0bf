"""A client of the masking protocol, for one round. Its secrets leave it only as shares."""

import secrets

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedmm_audit.secure_sum import shamir
from fedmm_audit.secure_sum.graph import Ring
from fedmm_audit.secure_sum.masks import KEY_BYTES, Mask, derive_pairwise_mask, derive_shared_key
from fedmm_audit.secure_sum.messages import PublicKeys, RevealedShares, UnmaskRequest
from fedmm_audit.secure_sum.rounds import ProtocolAbort, require_quorum


class Client:
    def __init__(self, client_id: int, ring: Ring, binding: bytes = b"") -> None:
        self._binding = binding
        self._client_id = client_id
        self._ring = ring
        self._channel_key = X25519PrivateKey.from_private_bytes(secrets.token_bytes(KEY_BYTES))
        self._mask_key = X25519PrivateKey.from_private_bytes(secrets.token_bytes(KEY_BYTES))
        self._seed = secrets.token_bytes(KEY_BYTES)
        self._peers: dict[int, PublicKeys] = {}
        self._channels: dict[int, bytes] = {}
        self._stored_shares: dict[
            int, bytes
        ] = {}  # by owner: a share of the seed, then of the mask key

    def get_public_keys(self) -> PublicKeys:
        return PublicKeys(
            channel=self._channel_key.public_key().public_bytes_raw(),
            mask=self._mask_key.public_key().public_bytes_raw(),
        )

    def share_secrets(self, peers: dict[int, PublicKeys]) -> dict[int, bytes]:
        """Shares of the seed and the mask key, encrypted for each neighbour that sent keys."""
        self._peers = peers
        holders, share_threshold = [self._client_id, *peers], self._ring.plan.shares_needed
        seeds = shamir.split_secret(self._seed, holders, share_threshold)
        mask_keys = shamir.split_secret(
            self._mask_key.private_bytes_raw(), holders, share_threshold
        )
        self._stored_shares[self._client_id] = seeds[self._client_id] + mask_keys[self._client_id]
        ciphertexts = {}
        for peer, keys in peers.items():
            self._channels[peer] = derive_shared_key(
                self._channel_key, keys.channel, b"share channel" + self._binding
            )
            ciphertexts[peer] = AESGCM(self._channels[peer]).encrypt(
                _make_nonce(self._client_id, peer), seeds[peer] + mask_keys[peer], None
            )
        return ciphertexts

    def derive_masks(self, ciphertexts: dict[int, bytes]) -> list[Mask]:
        """Return the self-mask, and a pairwise mask for each neighbour in `ciphertexts`."""
        masks = [Mask(self._seed)]
        for peer, ciphertext in ciphertexts.items():
            channel = AESGCM(self._channels[peer])
            try:
                self._stored_shares[peer] = channel.decrypt(
                    _make_nonce(peer, self._client_id), ciphertext, None
                )
            except InvalidTag:
                raise ProtocolAbort(
                    "a neighbour's shares were altered, or bound to another model"
                ) from None
            masks.append(
                derive_pairwise_mask(
                    self._mask_key, self._peers[peer].mask, self._client_id, peer, self._binding
                )
            )
        return masks

    def reveal_shares(self, request: UnmaskRequest) -> RevealedShares:
        """Reveal either the seed share or the mask key share of each owner.

        Both together would unmask the owner's vector.
        """
        stored_shares, self._stored_shares = self._stored_shares, {}
        if not stored_shares:
            raise ProtocolAbort("a client was asked to unmask twice")
        remaining = np.count_nonzero(request.contributed & request.present)
        require_quorum(int(remaining), self._ring.plan.threshold)
        if not self._ring.is_connected(request.contributed):
            raise ProtocolAbort(
                "the contributors' graph is split, so unmasking would show partial sums"
            )
        revealed = RevealedShares(seeds={}, mask_keys={})
        for owner, shares in stored_shares.items():
            if request.contributed[owner]:
                revealed.seeds[owner] = shares[: shamir.SHARE_BYTES]
            else:
                revealed.mask_keys[owner] = shares[shamir.SHARE_BYTES :]
        return revealed


def _make_nonce(sender: int, recipient: int) -> bytes:
    # A channel's key is new each round and carries one message each way.
    return sender.to_bytes(6) + recipient.to_bytes(6)
