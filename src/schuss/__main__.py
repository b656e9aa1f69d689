from schuss.command import main

main()
