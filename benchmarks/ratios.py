"""recmarket against its peers, on the same workload and with one thread each."""

from functools import partial

from benchmarks import peers
from benchmarks.measurement import measure_call, print_header, print_row, run_with_log

ALL_CONSUMERS_SERVED = {"consumers.browse_probability": 1.0}

# Each peer's workload, and its number of repeats.
PEERS = {
    "Cornac user-kNN": (partial(peers.run_cornac, "user"), 1),
    "Cornac item-kNN": (partial(peers.run_cornac, "item"), 1),
    "implicit cosine kNN": (peers.run_implicit, 5),
    "bare SimPy": (peers.run_simpy, 9),
    "empty SimPy": (partial(peers.run_simpy, is_empty=True), 9),
}
CASES = [
    ("yamashita2009", "user-cf", {}, "Cornac user-kNN"),
    ("yamashita2009", "item-cf", {}, "Cornac item-kNN"),
    ("umeda2009-2", "user-cf", ALL_CONSUMERS_SERVED, "implicit cosine kNN"),
    ("yamashita2009", "random", {}, "bare SimPy"),
    ("yamashita2009", "popular", {}, "bare SimPy"),
    ("yamashita2009", "random", {}, "empty SimPy"),
]


def main() -> None:
    print_header("Work", "recmarket", "Peer", "Its cost", "Its time over ours")
    for scenario, strategy, overrides, peer in CASES:
        run_recmarket = partial(run_with_log, scenario, strategy, **overrides)
        run_peer, peer_repeats = PEERS[peer]
        cost = measure_call(run_recmarket, partial(run_recmarket, steps=3), repeats=9)
        peer_cost = measure_call(run_peer, partial(run_peer, steps=3), repeats=peer_repeats)
        ratio = peer_cost.seconds / cost.seconds
        print_row(f"`{scenario}`, `{strategy}`", cost, peer, peer_cost, f"{ratio:.3g}")
