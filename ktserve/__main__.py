from ktserve.cli.main import main

main()
