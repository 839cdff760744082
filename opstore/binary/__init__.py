"""Parsers for ELF, DWARF, kallsyms and JIT symbol files."""
