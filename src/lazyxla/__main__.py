"""`python -m lazyxla`."""

import sys

from lazyxla._cli.main import main

sys.exit(main())
