"""Instruction data whose answers are real text: a corpus's rows, or the cells of a table."""
