from topicmill.cli.main import main

main()
