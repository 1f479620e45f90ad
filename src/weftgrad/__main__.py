"""`python -m weftgrad` is the `weftgrad` command."""

from weftgrad.cli.main import main

raise SystemExit(main())
