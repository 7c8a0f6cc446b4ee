from gemkiln.cli.main import main

main()
