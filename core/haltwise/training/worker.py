"""A further process on a node. `launching` starts it, with two files that it has written."""

import os
import pickle
import sys
import threading
from pathlib import Path

from haltwise.errors import describe


def _end_with_parent() -> None:
    os.read(0, 1)  # Not through sys.stdin, whose lock a forked data worker would inherit held.
    os._exit(1)


def main(brief: Path, work: Path) -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.path[:], place, backend, meeting = pickle.loads(brief.read_bytes())

    from haltwise.training.launching import take_part
    from haltwise.training.process_group import ProcessGroup, SharedError

    try:
        take_part(pickle.loads(work.read_bytes()), ProcessGroup(**place), backend, meeting)
    except (SharedError, KeyboardInterrupt):
        return 1
    except Exception as error:
        print(f"error in process {place['rank']}: {describe(error)}", file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
