"""Analysis of a trained model: inference, evaluation, search, the report and export."""
