"""From verdicts to words, tables, figures and files."""
