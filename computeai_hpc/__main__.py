from computeai_hpc.cli.main import main

main()
