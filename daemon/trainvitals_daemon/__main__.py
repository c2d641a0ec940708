from trainvitals_daemon.cli import main

main()
