from market.cli.main import main

main()
