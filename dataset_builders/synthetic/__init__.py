"""Instruction datasets that models write (`synth`), or that exist already (`curate`), through two filters."""
