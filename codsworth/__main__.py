from codsworth.cli import main

main()
