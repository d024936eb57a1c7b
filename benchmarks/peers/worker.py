"""Build one peer of one model and record its error: `python -m benchmarks.peers.worker MODEL PEER`."""

import sys

from benchmarks import machine
from benchmarks.corpus import Entry
from benchmarks.peers.catalog import available_peers
from benchmarks.peers.recipes import built
from benchmarks.peers.store import Store


def main(model_name: str, peer_name: str) -> None:
    store = Store(Entry(model_name))
    peer = available_peers(store.entry.is_tflite)[peer_name]
    built(store, peer.recipe)
    error = store.fresh_error(store.load(peer, machine.usable_threads()))
    store.error_file(peer).write_text(repr(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
