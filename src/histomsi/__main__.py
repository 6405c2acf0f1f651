from histomsi.cli import main

main()
