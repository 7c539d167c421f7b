"""`python -m hrn_cli`, which is what torchrun starts."""

from .main import main

main()
