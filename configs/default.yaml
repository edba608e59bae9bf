# Every key at its default. `prefloop init` writes them out, each with its help.
{}
