"""One round of pairwise masking (Bonawitz et al., 2017), with every party in this process."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from fedmm_audit.secure_sum.client import Client
from fedmm_audit.secure_sum.encoding import Words
from fedmm_audit.secure_sum.graph import Ring, make_plan
from fedmm_audit.secure_sum.masks import apply_masks
from fedmm_audit.secure_sum.messages import count_wire_bytes
from fedmm_audit.secure_sum.meter import Meter
from fedmm_audit.secure_sum.rounds import (
    Outcome,
    ProtocolAbort,
    Stage,
    check_round,
    list_present_clients,
)
from fedmm_audit.secure_sum.server import Server


def masked_sum(
    vectors: Words,
    threshold: int,
    dropouts: Mapping[int, Stage] | None = None,
    neighbours: int | None = None,
    bindings: Sequence[bytes] | None = None,
) -> Outcome:
    """Sum the rows of `vectors` modulo 2^32, unless fewer than `threshold` clients remain.

    `dropouts` maps a row to the first stage that its client misses. A client that misses only
    the unmasking still counts in the sum. `neighbours` overrides the degree of `make_plan`.
    Each client's binding enters its keys, so the round aborts unless all are equal.
    """
    dropouts, bindings = dropouts or {}, bindings or [b""] * len(vectors)
    check_round(vectors, threshold, dropouts)
    plan = make_plan(len(vectors), int(threshold), neighbours)
    meter = Meter(len(vectors))
    with meter.server.measure():
        ring = Ring(plan)
        server = Server(ring, bindings[0])
    result: Words | ProtocolAbort
    try:
        result = _run_protocol(vectors, dropouts, bindings, ring, server, meter)
    except ProtocolAbort as abort:
        result = abort.with_traceback(None)  # whose frames hold every client's secrets
    return meter.build_outcome(result, list(server.view.masked), server.view)


def _run_protocol(
    vectors: Words,
    dropouts: Mapping[int, Stage],
    bindings: Sequence[bytes],
    ring: Ring,
    server: Server,
    meter: Meter,
) -> Words:
    list_present = partial(list_present_clients, clients=len(vectors), dropouts=dropouts)

    meter.download_bytes += _count_total_bytes(ring.positions for _ in list_present(Stage.KEYS))
    with meter.clients.measure():
        clients = {c: Client(c, ring, bindings[c]) for c in list_present(Stage.KEYS)}
        keys = {c: client.get_public_keys() for c, client in clients.items()}
    meter.upload_bytes += _count_total_bytes(keys.values())
    with meter.server.measure():
        peers = server.route_keys(keys)

    meter.download_bytes += _count_total_bytes(peers[c] for c in list_present(Stage.SHARES))
    with meter.clients.measure():
        ciphertexts = {c: clients[c].share_secrets(peers[c]) for c in list_present(Stage.SHARES)}
    meter.upload_bytes += _count_total_bytes(ciphertexts.values())
    with meter.server.measure():
        received_shares = server.route_shares(ciphertexts)

    # In ring order, the rows that share masks are in the cache together.
    senders = sorted(list_present(Stage.VECTOR), key=lambda c: int(ring.positions[c]))
    meter.download_bytes += _count_total_bytes(received_shares[c] for c in senders)
    with meter.clients.measure():
        rows = vectors[senders]
        saved_seconds = apply_masks(
            rows, [clients[c].derive_masks(received_shares[c]) for c in senders]
        )
    meter.clients.seconds += saved_seconds
    meter.upload_bytes += rows.nbytes
    with meter.server.measure():
        server.collect_vectors(dict(sorted(zip(senders, rows, strict=True))))

    # The liveness check lets clients abort before they reveal a share. On a sparse graph, fewer
    # than `threshold` responses could already be enough to unmask the sum.
    remaining = list_present(Stage.UNMASKING)
    meter.upload_bytes += _count_total_bytes(remaining)
    with meter.server.measure():
        request = server.request_unmasking(remaining)

    meter.download_bytes += _count_total_bytes(request for _ in remaining)
    with meter.clients.measure():
        revealed = {c: clients[c].reveal_shares(request) for c in remaining}
    meter.upload_bytes += _count_total_bytes(revealed.values())
    with meter.server.measure():
        return server.unmask_sum(revealed)


def _count_total_bytes(messages: Iterable[object]) -> int:
    return sum(map(count_wire_bytes, messages))
