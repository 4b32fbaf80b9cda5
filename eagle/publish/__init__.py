"""The Hub, model cards, and other tools' formats."""
