from stitch_server.cli import main

main()
