from chartfuse.cli import main

main()
