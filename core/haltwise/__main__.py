import sys

from haltwise.cli import main

sys.exit(main())
