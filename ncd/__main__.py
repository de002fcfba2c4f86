"""`python -m ncd` is the `ncd` command."""

from ncd.cli import main

raise SystemExit(main())
