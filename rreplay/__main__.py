from rreplay.cli import main

main()
