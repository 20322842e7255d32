import sys

from haltwise_runtime.cli import main

sys.exit(main())
