from graphfit.cli import main

main()
