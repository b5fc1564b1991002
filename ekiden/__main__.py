from ekiden.cli.app import main

main()
