"""Checks that a modality reads alike in another process, as it must when its model is loaded."""

import os
import pickle
import subprocess
import sys

from haltwise.kit.findings import Skip, demand
from haltwise.kit.reading import is_same
from haltwise.kit.rig import Rig

_READ = """
import pickle, sys
out, sys.stdout = sys.stdout.buffer, sys.stderr
sys.path[:] = pickle.load(sys.stdin.buffer)
cls, options, state, sources = pickle.load(sys.stdin.buffer)
modality = cls(options)
modality.restore(state)
pickle.dump([modality.read(source) for source in sources], out)
"""


def another_process(rig: Rig) -> None:
    """Python hashes strings differently in each process, and so orders sets of them differently."""
    modality = rig.bundle.modality
    try:
        given = pickle.dumps((type(modality), modality.options, rig.bundle.states["modality"], rig.sources))
        child = subprocess.run(
            [sys.executable, "-P", "-c", _READ],
            input=pickle.dumps(sys.path) + given,
            env={**os.environ, "PYTHONHASHSEED": "random"},
            capture_output=True,
            check=True,
        )
    except (pickle.PicklingError, AttributeError, TypeError, subprocess.CalledProcessError) as error:
        raise Skip("its class or its inputs cannot be sent there. Put the class in a file, and check that.") from error
    for theirs, ours in zip(pickle.loads(child.stdout), rig.samples, strict=True):
        demand(
            is_same(theirs, ours),
            "an input is read differently in another process, so a saved model would fail. Python's hash() and the "
            "order of a set change from one to the next: use zlib.crc32, or a sorted vocabulary from fit.",
        )
