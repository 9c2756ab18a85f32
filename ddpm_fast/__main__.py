from ddpm_fast.cli import main

raise SystemExit(main())
