from rlx_run.cli.main import main

main()
