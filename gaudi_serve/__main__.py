from gaudi_serve.cli import main

main()
