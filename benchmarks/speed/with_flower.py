"""A round of Flower's SecAgg+: its clients' four stages, and its server's arithmetic.

Unlike Flower's workflow, this builds no messages and combines only as many shares as are needed.
"""

from collections import defaultdict

import numpy as np
from flwr.client.mod.secure_aggregation.secaggplus_mod import (
    SecAggPlusState,
    _collect_masked_vectors,
    _setup,
    _share_keys,
    _unmask,
)
from flwr.common import bytes_to_ndarray, ndarrays_to_parameters
from flwr.common.secure_aggregation.crypto.shamir import combine_shares
from flwr.common.secure_aggregation.quantization import dequantize
from flwr.common.secure_aggregation.secaggplus_constants import Key
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from tasks import Aggregation, Workload

_LEVELS, _MODULUS = 2**22, 2**32  # Flower's defaults


def aggregate_securely(task: Aggregation) -> Workload:
    updates = [ndarrays_to_parameters([update]) for update in task.generate_updates()]
    return lambda: _run_round(task, updates)


def _run_round(task: Aggregation, updates: list) -> np.ndarray:
    nodes = range(task.clients)
    hops = range(-(task.neighbours // 2), task.neighbours - task.neighbours // 2 + 1)
    neighbourhoods = [[(node + hop) % task.clients for hop in hops] for node in nodes]
    states = [SecAggPlusState(nid=node) for node in nodes]
    settings = {
        Key.SAMPLE_NUMBER: task.clients,
        Key.SHARE_NUMBER: task.neighbours + 1,
        Key.THRESHOLD: task.shares_needed,
        Key.CLIPPING_RANGE: task.range,
        Key.TARGET_RANGE: _LEVELS,
        Key.MOD_RANGE: _MODULUS,
        Key.MAX_WEIGHT: 1.0,
    }
    announced = [_setup(state, settings) for state in states]
    keys = [(reply[Key.PUBLIC_KEY_1], reply[Key.PUBLIC_KEY_2]) for reply in announced]

    inboxes = [{Key.SOURCE_LIST: [], Key.CIPHERTEXT_LIST: []} for _ in nodes]
    for node in nodes:
        sent = _share_keys(
            states[node], {str(other): keys[other] for other in neighbourhoods[node]}
        )
        for to, text in zip(sent[Key.DESTINATION_LIST], sent[Key.CIPHERTEXT_LIST], strict=True):
            inboxes[to][Key.SOURCE_LIST].append(node)
            inboxes[to][Key.CIPHERTEXT_LIST].append(text)

    total = np.zeros(task.values, np.int64)
    for state, inbox, update in zip(states, inboxes, updates, strict=True):
        _, masked = _collect_masked_vectors(state, inbox, 1, update)[Key.MASKED_PARAMETERS]
        total += bytes_to_ndarray(masked)

    shares = defaultdict(list)
    for state, neighbourhood in zip(states, neighbourhoods, strict=True):
        revealed = _unmask(
            state, {Key.ACTIVE_NODE_ID_LIST: neighbourhood, Key.DEAD_NODE_ID_LIST: []}
        )
        for owner, share in zip(revealed[Key.NODE_ID_LIST], revealed[Key.SHARE_LIST], strict=True):
            shares[owner].append(share)
    for owner_shares in shares.values():
        seed = combine_shares(owner_shares[: task.shares_needed])
        # Each vector comes after one number, the client's weight.
        total -= pseudo_rand_gen(seed, _MODULUS, [(1,), (task.values,)])[1]
    (shifted,) = dequantize([total % _MODULUS], task.range, _LEVELS)
    return shifted - (task.clients - 1) * task.range
