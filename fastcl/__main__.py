from fastcl.cli import main

main()
