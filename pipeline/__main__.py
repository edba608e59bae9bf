"""For `accelerate launch -m prefloop.pipeline`."""

from .cli import main

main()
