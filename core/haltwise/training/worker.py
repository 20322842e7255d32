"""A further process on a node. `launching` starts it, with a file of pickled work and its rank."""

import os
import pickle
import sys
import threading
from dataclasses import replace
from pathlib import Path

from haltwise_runtime.errors import describe


def _end_with_parent() -> None:
    os.read(0, 1)  # Not through sys.stdin, whose lock a forked data worker would inherit held.
    os._exit(1)


def main(file: Path, rank: int) -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from haltwise.training.launching import join_group
    from haltwise.training.process_group import SharedError

    try:
        work, group, backend, rendezvous = pickle.loads(file.read_bytes())
        join_group(work, replace(group, rank=rank), backend, rendezvous)
    except (SharedError, KeyboardInterrupt):
        return 1
    except Exception as error:
        print(f"error in process {rank}: {describe(error)}", file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
