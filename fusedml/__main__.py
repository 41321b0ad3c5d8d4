from fusedml.cli import main

main()
