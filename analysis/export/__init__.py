"""Writing tables, and models in other tools' formats."""
