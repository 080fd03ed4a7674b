"""`tiwizi run`: several stages from one recipe, each skipped while its inputs stay the same."""
