"""Make the peers' environments, or the named ones: python -m benchmarks.peers [NAME]..."""

import sys

from benchmarks.peers.environments import PEERS, folder_of, make

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PEERS):
        sys.exit(f"There is no peer {unknown.pop()}. Choose from {', '.join(PEERS)}.")
    for name in sys.argv[1:] or PEERS:
        make(name)
        print(f"{name} is in {folder_of(name)}")
