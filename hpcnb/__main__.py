from hpcnb.cli.main import main

raise SystemExit(main())
